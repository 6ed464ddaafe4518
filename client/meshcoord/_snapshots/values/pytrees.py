"""The types that are registered with JAX as pytree nodes, as a `Family`."""

from __future__ import annotations

from typing import Any

import jax

from meshcoord._snapshots.errors import Misfit
from meshcoord._snapshots.values import plain
from meshcoord._snapshots.values.containers import Container, Make


def take_apart(value: Any) -> Container | None:
    if not (node := _node(value)):
        return None
    static = _plain_parts(node[1].node_data()[1])
    return Container(
        "pytree node", node[0], {"static": static, "children": list(node[0])}, needs_template=True
    )


def maker(kind: str, details: dict[str, Any], like: Any) -> Make:
    if not (node := _node(like)):
        raise Misfit("is a pytree node in the snapshot, but not in the script")
    keys, treedef = node
    node_type, own = treedef.node_data()
    # With other children, the static data are those of another structure, which is refused.
    if details["static"] != _plain_parts(own) and details["children"] == list(keys):
        static = node_type, _merged(own, details["static"])
        registry = jax.tree_util.default_registry
        treedef = treedef.from_node_data_and_children(registry, static, treedef.children())
    return lambda children, _: treedef.unflatten([children[key] for key in keys])


def _plain_parts(static: Any) -> Any:
    """Of a node's static data. The rest, such as its functions, stays as the script has it."""
    try:
        return {"plain": plain.encode(static)}
    except plain.NotPlain:
        return {"parts": list(map(_plain_parts, static))} if type(static) is tuple else {}


def _merged(own: Any, saved: dict[str, Any]) -> Any:
    if "plain" in saved:
        return plain.decode(saved["plain"])
    is_alike = type(own) is tuple and len(own) == len(saved.get("parts", ()))
    return tuple(map(_merged, own, saved["parts"])) if is_alike and own else own


def _node(value: Any) -> tuple[dict[str, Any], Any] | None:
    """Its children, and its treedef."""
    if value is None:
        return None
    children, treedef = jax.tree.flatten_with_path(value, is_leaf=lambda child: child is not value)
    if jax.tree_util.treedef_is_leaf(treedef) and children:
        return None
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}, treedef

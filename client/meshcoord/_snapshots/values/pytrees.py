"""The types that are registered with JAX as pytree nodes, as a `Family`."""

from __future__ import annotations

from typing import Any

import jax

from meshcoord._snapshots.errors import Misfit
from meshcoord._snapshots.values.containers import Container, Make


def take_apart(value: Any) -> Container | None:
    if not (node := _node(value)):
        return None
    return Container("pytree node", node[0], needs_template=True)


def maker(kind: str, details: dict[str, Any], like: Any) -> Make:
    if not (node := _node(like)):
        raise Misfit("is a pytree node in the snapshot, but not in the script")
    keys, treedef = node
    return lambda children, _: treedef.unflatten([children[key] for key in keys])


def _node(value: Any) -> tuple[dict[str, Any], Any] | None:
    """Its children, and its treedef."""
    if value is None:
        return None
    children, treedef = jax.tree.flatten_with_path(value, is_leaf=lambda child: child is not value)
    if jax.tree_util.treedef_is_leaf(treedef) and children:
        return None
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}, treedef

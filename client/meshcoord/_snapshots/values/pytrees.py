"""The types that are registered with JAX as pytree nodes, as a `Family`."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from types import FunctionType
from typing import Any

import jax

from meshcoord._snapshots.errors import Misfit
from meshcoord._snapshots.values import classes, plain
from meshcoord._snapshots.values.containers import Container, Make

_DEEPEST = 12


def take_apart(value: Any) -> Container | None:
    if not (node := _node(value)):
        return None
    static = dict(_static_parts(node[1].node_data()[1], ""))
    return Container("pytree node", node[0], needs_template=True, static=static)


def maker(kind: str, details: dict[str, Any], like: Any) -> Make:
    if not (node := _node(like)):
        raise Misfit("is a pytree node in the snapshot, but not in the script")
    keys, treedef = node
    if changed := details.get("static"):
        node_type, own = treedef.node_data()
        are_plain = all("plain" in each for each in changed.values())
        if not (are_plain and changed.keys() <= dict(_static_parts(own, "")).keys()):
            why = "had got static data in training that can't be kept, such as another function"
            raise Misfit(why, came_in_training=True)
        static, registry = (node_type, _with(changed, own, "")), jax.tree_util.default_registry
        treedef = treedef.from_node_data_and_children(registry, static, treedef.children())
    return lambda children, _: treedef.unflatten([children[key] for key in keys])


def _static_parts(static: Any, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if type(static) is tuple and static:
        for number, each in enumerate(static):
            yield from _static_parts(each, f"{name}.{number}")
        return
    try:
        yield name, {"plain": plain.encode(static)}
    except plain.NotPlain:
        yield name, {"fingerprint": hash(_outline(static, _DEEPEST))}


def _with(changed: dict[str, Any], static: Any, name: str) -> Any:
    if type(static) is tuple and static:
        return tuple(_with(changed, each, f"{name}.{n}") for n, each in enumerate(static))
    return plain.decode(changed[name]["plain"]) if name in changed else static


def _outline(value: Any, depth: int) -> Hashable:
    """Equal for two functions that were made alike, as by two equal calls of `optax.adam`."""
    if plain.is_scalar(value) or not depth:
        return repr(value) if depth else None
    if isinstance(value, tuple):
        return tuple(_outline(each, depth - 1) for each in value)
    if not isinstance(value, FunctionType):
        return classes.name_of(value) if callable(value) else None
    held = []
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is still empty.
            held.append(cell.cell_contents)
    return value.__code__, _outline(tuple(held), depth - 1)


def _node(value: Any) -> tuple[dict[str, Any], Any] | None:
    """Its children, and its treedef."""
    if value is None:
        return None
    children, treedef = jax.tree.flatten_with_path(value, is_leaf=lambda child: child is not value)
    if jax.tree_util.treedef_is_leaf(treedef) and children:
        return None
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}, treedef

"""The dicts, lists and pytree nodes that hold a state's leaves."""

from __future__ import annotations

import copy
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Mapping, MutableMapping
from typing import Any

# The keys and indices that lead to a value. The first is "state" or "generators".
Path = tuple[Hashable, ...]

PYTREE_NODE = "node"
_SCALARS = frozenset({type(None), bool, int, float, str})
# Subclasses come first.
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (Counter, OrderedDict, dict)}
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_BUILT_IN = {**_MAPPINGS, **_SEQUENCES}


def name_of(path: Path) -> str:
    return ".".join(map(str, path[1:])) or "the state"


def is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS


def are_scalars(values: Any) -> bool:
    return _SCALARS.issuperset(map(type, values))


def is_key(key: Any) -> bool:
    return all(map(is_key, key)) if type(key) is tuple else is_scalar(key)


def key_from_json(key: Any) -> Hashable:
    return tuple(map(key_from_json, key)) if isinstance(key, list) else key


def is_sequence(kind: str) -> bool:
    return kind in _SEQUENCES


def take_apart(value: Any) -> tuple[str, dict[Any, Any]] | None:
    """Its kind, and what it holds. None if it is no container."""
    for kind, built_in in _BUILT_IN.items():
        if isinstance(value, built_in):
            items: Any = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            return kind, dict(enumerate(items) if is_sequence(kind) else items.items())
    if node := _pytree_node(value):
        return PYTREE_NODE, node[0]
    return ("dict", dict(value)) if isinstance(value, Mapping) else None


def remake(kind: str, children: dict[Any, Any], like: Any, in_place: bool) -> Any:
    """A container of this kind, or of the type of the script's own, which is `like`."""
    if kind == PYTREE_NODE:
        node = _pytree_node(like)
        assert node
        return node[1].unflatten([children[key] for key in node[0]])
    if not is_sequence(kind):
        if not isinstance(like, MutableMapping):
            return _MAPPINGS[kind](children)
        mapping = like if in_place else copy.copy(like)
        mapping.clear()
        mapping.update(children)
        return mapping

    items = list(children.values())
    if not isinstance(like, _SEQUENCES[kind]):
        return _SEQUENCES[kind](items)
    if isinstance(like, tuple | frozenset):
        return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)
    collection = like if in_place else copy.copy(like)
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)
    return collection


def _pytree_node(value: Any) -> tuple[dict[str, Any], Any] | None:
    """The children of a type that is registered with JAX, and its treedef."""
    if not (jax := sys.modules.get("jax")) or is_scalar(value) or type(value) is object:
        return None
    children, treedef = jax.tree.flatten_with_path(value, is_leaf=lambda child: child is not value)
    if jax.tree_util.treedef_is_leaf(treedef) and children:
        return None
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}, treedef

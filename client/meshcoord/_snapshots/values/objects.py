"""Objects whose attributes or items are all their state, as a `Family`.

A snapshot makes dataclasses, namespaces and the script's own plain classes by name. A library's
plain class, and any function, has to be in the script's state already.
"""

from __future__ import annotations

import array
import copy
import dataclasses
import sys
from collections.abc import Iterable, Mapping, MutableMapping
from functools import partial
from inspect import ismemberdescriptor, isroutine
from typing import Any

from meshcoord._snapshots.errors import Misfit
from meshcoord._snapshots.values import classes
from meshcoord._snapshots.values.containers import Container, Make
from meshcoord_protocol.failure import is_library_file

_NAMESPACES = ("argparse:Namespace", "types:SimpleNamespace")
_MADE_BY_DEFAULT = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


def take_apart(value: Any) -> Container | None:
    kind = type(value)
    if kind is partial:
        return Container("partial", {n: getattr(value, n) for n in ("func", "args", "keywords")})
    if isinstance(value, type) or isroutine(value):
        named = {"class": classes.name_of(value), "code": _fingerprint_of(value)}
        return Container("function", {}, named, needs_template=True)
    details = {"class": classes.name_of(kind)}
    if kind is array.array:
        parts = {"typecode": value.typecode, "bytes": value.tobytes()}
        return Container("array.array", parts, is_one_value=True)
    if _is_record(kind):
        return Container("object", _attributes_of(value), details)
    if isinstance(value, Mapping):
        return Container("mapping", dict(value), details, needs_template=True)
    # A loader's place in its data is in its iterator, which its attributes don't show.
    if _is_plain(value) and not isinstance(value, Iterable):
        return Container(
            "object", _attributes_of(value), details, needs_template=not is_scripts(kind)
        )
    return None


def maker(kind: str, details: dict[str, Any], like: Any) -> Make:
    if kind == "array.array":
        return partial(_make_array, like)
    if kind == "partial":
        return lambda parts, _: partial(parts["func"], *parts["args"], **parts["keywords"])
    if kind == "object":
        return partial(_make_object, classes.find(details["class"], _is_made_by_name, like), like)
    if details["class"] != classes.name_of(like if kind == "function" else type(like)):
        name = details["class"].rpartition(":")[2]
        raise Misfit(f"is {name} in the snapshot, but not in the script", came_in_training=True)
    return partial(_make_mapping, like) if kind == "mapping" else lambda *_: like


def _is_made_by_name(kind: type) -> bool:
    return _is_record(kind) or is_scripts(kind)


def is_scripts(kind: Any) -> bool:
    """Whether a class or function is the script's own, and not a library's."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and not is_library_file(file))


def _fingerprint_of(function: Any) -> str:
    """What tells two lambdas apart, within one process."""
    if not (code := getattr(function, "__code__", None)):
        return ""
    return str(hash(code))


def _is_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or classes.name_of(kind) in _NAMESPACES


def _is_plain(value: Any) -> bool:
    """Whether pickle too would keep its attributes, and nothing else."""
    kind = type(value)
    if any(getattr(kind, n, None) is not getattr(object, n, None) for n in _MADE_BY_DEFAULT):
        return False
    try:
        return kind is not object and bool(value.__reduce_ex__(2))
    except TypeError:  # It has state in C, as a lock has.
        return False


def _attributes_of(value: Any) -> dict[str, Any]:
    members = (each for base in type(value).__mro__ for each in vars(base).items())
    slots = (name for name, member in members if ismemberdescriptor(member) and name[:2] != "__")
    in_slots = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return getattr(value, "__dict__", {}) | in_slots


def _make_object(kind: Any, like: Any, attributes: dict[str, Any], in_place: bool) -> Any:
    is_frozen = dataclasses.is_dataclass(kind) and vars(kind).get("__setattr__") is not None
    made = like if in_place and type(like) is kind and not is_frozen else kind.__new__(kind)
    for name in _attributes_of(made).keys() - attributes.keys():
        object.__delattr__(made, name)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def _make_mapping(like: Any, items: dict[Any, Any], in_place: bool) -> Any:
    if not isinstance(like, MutableMapping):
        return type(like)(items)
    mapping = like if in_place else copy.copy(like)
    mapping.clear()
    mapping.update(items)
    return mapping


def _make_array(like: Any, parts: dict[str, Any], in_place: bool) -> Any:
    made = array.array(parts["typecode"], parts["bytes"])
    if in_place and isinstance(like, array.array) and like.typecode == made.typecode:
        like[:] = made
        return like
    return made

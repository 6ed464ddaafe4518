"""Classes by name. A snapshot can name only what the script has imported, and imports nothing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from meshcoord._snapshots.errors import Misfit


def name_of(named: Any) -> str:
    """Of a class or a function."""
    kind = named if hasattr(named, "__qualname__") else type(named)
    return f"{kind.__module__}:{kind.__qualname__}"


def look_up(name: str) -> Any:
    module, _, attributes = name.partition(":")
    found: Any = sys.modules.get(module)
    for attribute in attributes.split("."):
        found = getattr(found, "__dict__", {}).get(attribute)
    return found


def find(name: str, is_allowed: Callable[[type], bool], like: Any = None) -> Any:
    """The class of this name, which may be that of the script's own value."""
    if name_of(type(like)) == name:
        return type(like)
    if not isinstance(found := look_up(name), type):  # It was defined in a function.
        found = next((each for each in _all_classes() if name_of(each) == name), None)
    if not found or not is_allowed(found):
        short = name.rpartition(":")[2]
        why = f"is a {short} in the snapshot, and the script has none there or anywhere yet"
        raise Misfit(why, came_in_training=True)
    return found


def _all_classes() -> Iterator[type]:
    """Siblings come newest first."""
    unvisited, seen = [object], set[int]()
    while unvisited:
        if id(each := unvisited.pop()) not in seen:
            seen.add(id(each))
            unvisited += type.__subclasses__(each)
            yield each

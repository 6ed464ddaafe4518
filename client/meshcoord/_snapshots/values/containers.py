"""Values that hold others: how each kind is taken apart, and put together again."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any, Protocol

# The keys and indices that lead to a value. The first is "state" or "generators".
Path = tuple[Hashable, ...]
# From a container's restored children to the container. With True, it may fill the script's own.
Make = Callable[[dict[Any, Any], bool], Any]

# The child in which a subclass of dict or list has its attributes.
ATTRIBUTES = "__dict__"

# Each family's name in an index, the module that a script with such values has imported, and ours.
# They are asked in this order.
_FAMILIES = {
    "built-in": ("builtins", "values.collections"),
    "torch": ("torch", "torch.compound"),
    "generator": ("builtins", "values.generators"),
    "pytree": ("jax", "values.pytrees"),
    "object": ("builtins", "values.objects"),
}


@dataclass
class Container:
    kind: str
    children: dict[Any, Any]
    # Whatever else it takes to make one like it, as JSON.
    details: dict[str, Any] = field(default_factory=dict)
    # Its children's keys are their positions.
    is_sequence: bool = False
    # It can be made again only if the script has one like it in that place.
    needs_template: bool = False
    # Its children are its parts, and the script has no say in which there are.
    is_one_value: bool = False
    # Such a value, whose parts are its memory and not copies of it.
    is_wrapper: bool = False
    # What it holds besides its children, by name. Each has a "plain" value, or a "fingerprint".
    static: dict[str, dict[str, Any]] = field(default_factory=dict)
    family: str = ""


class Family(Protocol):
    def take_apart(self, value: Any) -> Container | None:
        """None for a value of another family. Raises ValueError for one that can't be kept."""

    def maker(self, kind: str, details: dict[str, Any], like: Any) -> Make:
        """`like` is the script's value in that place, if any. Raises Misfit."""


@cache
def family(name: str) -> Family:
    module: Family = import_module(f"meshcoord._snapshots.{_FAMILIES[name][1]}")
    return module


def take_apart(value: Any) -> Container | None:
    for name, (theirs, _) in _FAMILIES.items():
        if theirs in sys.modules and (container := family(name).take_apart(value)):
            container.family = name
            return container
    return None


def name_of(path: Path) -> str:
    return ".".join(map(str, path[1:])) or "the state"

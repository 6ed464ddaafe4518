"""Telling what kind of value a part of the script's state is."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from meshcoord._snapshots.values import containers, plain
from meshcoord._snapshots.values.arrays import describe
from meshcoord._snapshots.values.containers import Path
from meshcoord._snapshots.values.stateful import Bookkeeping, KeptBooks, Stateful


def has_state_dict(value: Any) -> bool:
    if plain.is_scalar(value) or isinstance(value, type):
        return False
    # A dict that answers for its items as attributes has no such methods, and may raise anything.
    asked = type(value) if isinstance(value, dict) else value
    return all(callable(getattr(asked, name, None)) for name in ("state_dict", "load_state_dict"))


def as_stateful(value: Any) -> Stateful | None:
    """Raises ValueError for an object that can't be kept."""
    if not has_state_dict(value):
        return None
    if isinstance(value, Bookkeeping):
        return KeptBooks(value)
    if "torch" not in sys.modules:
        return Stateful(value)
    stateful: Stateful = import_module("meshcoord._snapshots.torch.objects").wrap(value)
    return stateful


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """All that isn't a container, without looking into objects that have a state dict."""
    unvisited, seen = [(path, value)], {}
    while unvisited:
        path, value = unvisited.pop()
        container = None
        if not (plain.is_scalar(value) or has_state_dict(value)):
            with contextlib.suppress(ValueError):
                container = None if describe(value) else containers.take_apart(value)
        if not container or container.is_one_value:
            yield path, value
        elif id(value) not in seen:
            seen[id(value)] = value
            unvisited += reversed([((*path, k), v) for k, v in container.children.items()])

"""The values with which a script starts, such as a learning rate.

They are the same at every start, so one that differs has been edited. A snapshot then undoes that.
"""

from __future__ import annotations

import contextlib
import dataclasses
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any

from xxhash import xxh3_64_hexdigest

from meshcoord._snapshots.values import plain
from meshcoord._snapshots.values.arrays import describe
from meshcoord._snapshots.values.containers import Path, name_of
from meshcoord._snapshots.values.walking import as_stateful, has_state_dict

# Anything larger is data, and not a setting.
_MOST_KEPT, _MOST_ITEMS, _DEEPEST, _LONGEST = 4096, 256, 8, 100


def of(state: Any) -> dict[str, str]:
    """Each one's repr, by its name."""
    return dict(islice(_within(("state",), state, set()), _MOST_KEPT))


def hashed(settings: dict[str, str]) -> dict[str, str]:
    """For a snapshot. An object's attributes may have secrets that its state dict doesn't."""
    return {name: xxh3_64_hexdigest(value.encode()) for name, value in settings.items()}


def edited(first: dict[str, str], now: dict[str, str]) -> dict[str, str]:
    """Those of `now` that don't have the hashes of `first`."""
    return {name: now[name] for name, its in hashed(now).items() if first.get(name, its) != its}


def overridden(edits: dict[str, str], restored: Any) -> list[str]:
    now = of(restored) if edits else {}
    changed = ((name, value) for name, value in edits.items() if now.get(name, value) != value)
    return [f"{name} is {now[name][:_LONGEST]}, not {value[:_LONGEST]}" for name, value in changed]


def _within(path: Path, value: Any, objects: set[int]) -> Iterator[tuple[str, str]]:
    if has_state_dict(value):
        # A scheduler holds its optimizer, and a wrapper may hold what couldn't be kept by itself.
        stateful = None
        with contextlib.suppress(ValueError):
            stateful = None if id(value) in objects else as_stateful(value)
        objects.add(id(value))
        value = stateful.settings() if stateful else {}
    if (children := _children_of(value)) is None:
        with contextlib.suppress(ValueError):
            if "param_groups" in path and (array := describe(value)) and not array.shape:
                value = value.item()
            if not isinstance(value, bytes | tuple):
                plain.encode(value)
                yield name_of(path), repr(value)
    elif len(path) < _DEEPEST:
        for key, child in children.items():
            yield from _within((*path, key), child, objects)


def _children_of(value: Any) -> dict[Any, Any] | None:
    """Of those containers that can be read without running any of the script's code."""
    if isinstance(value, dict | list | tuple):
        if len(value) > _MOST_ITEMS:
            return {}
        return dict(dict.items(value) if isinstance(value, dict) else enumerate(value))
    is_record = isinstance(value, Namespace | SimpleNamespace) or dataclasses.is_dataclass(
        type(value)
    )
    return getattr(value, "__dict__", {}) if is_record else None

"""The values with which a script starts, such as a learning rate.

They are the same at every start, so one that differs has been edited. A snapshot then undoes that.
"""

from __future__ import annotations

import contextlib
from typing import Any

from meshcoord._snapshots.values import plain
from meshcoord._snapshots.values.arrays import describe
from meshcoord._snapshots.values.containers import Path, name_of
from meshcoord._snapshots.values.walking import as_stateful, has_state_dict, leaves

_MOST_KEPT, _LONGEST, _MOST_ITEMS = 4096, 100, 64


def of(state: Any) -> dict[str, str]:
    """Each one's repr, by its name."""
    found: dict[str, str] = {}
    for path, leaf in leaves(state, ("state",), _MOST_ITEMS):
        stateful = as_stateful(leaf)
        inner = leaves(stateful.settings(), path, _MOST_ITEMS, 4) if stateful else [(path, leaf)]
        for its_path, value in inner:
            if len(found) < _MOST_KEPT and (shown := _shown(its_path, value)):
                found[name_of(its_path)] = shown
    return found


def edited(first: dict[str, str], now: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in now.items() if first.get(name, value) != value}


def overridden(edits: dict[str, str], restored: Any) -> list[str]:
    now = of(restored) if edits else {}
    changed = ((name, value) for name, value in edits.items() if now.get(name, value) != value)
    return [f"{name} is {now[name]}, not {value}" for name, value in changed]


def _shown(path: Path, value: Any) -> str:
    if has_state_dict(value):
        return ""
    with contextlib.suppress(ValueError):
        if "param_groups" in path and (array := describe(value)) and not array.shape:
            value = value.item()
        plain.encode(value)
        return repr(value)[:_LONGEST]
    return ""

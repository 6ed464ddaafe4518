"""Turning a rank's state into an index, and a list of the pieces of bytes that it refers to."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from meshcoord._snapshots.values import containers
from meshcoord._snapshots.values.arrays import Array, Entry, Shard, describe
from meshcoord._snapshots.values.containers import Path, name_of
from meshcoord._snapshots.values.stateful import as_stateful
from meshcoord_protocol.errors import UsageError

_DEEPEST = 64


@dataclass
class Piece:
    number: int
    # Of the first array that has it.
    path: Path
    array: Array
    shard: Shard


class Flattened:
    def __init__(self) -> None:
        # By the repr of each value's path.
        self.entries: dict[str, Entry] = {}
        self.pieces: dict[Hashable, Piece] = {}

    def add(self, path: Path, value: Any) -> None:
        if len(path) > _DEEPEST:
            raise _cant_keep(path[:4], f"is nested over {_DEEPEST} deep, or contains itself")
        if stateful := None if containers.is_scalar(value) else as_stateful(value):
            self.add(path, stateful.state())
            self.entries[repr(path)]["notes"] = stateful.notes()
        else:
            self.entries[repr(path)] = self._entry(path, value)

    def _entry(self, path: Path, value: Any) -> Entry:
        if containers.is_scalar(value):
            return {"kind": "scalar", "value": value}
        if type(value) is complex:
            return {"kind": "complex", "value": [value.real, value.imag]}
        try:
            array = describe(value)
        except ValueError as why:
            raise _cant_keep(path, str(why)) from None
        if array:
            return self._array_entry(path, array)
        if not (container := containers.take_apart(value)):
            raise _cant_keep(
                path,
                f"is a {type(value).__qualname__}. Leaves must be tensors, arrays, bytes or plain "
                "Python data; other objects need state_dict() and load_state_dict(), or give "
                "their state in their place",
            )

        kind, children = container
        if containers.is_sequence(kind) and containers.are_scalars(children.values()):
            return {"kind": kind, "value": list(children.values())}
        for key, child in children.items():
            if not containers.is_key(key):
                raise _cant_keep(path, f"has a key that is a {type(key).__qualname__}")
            self.add((*path, key), child)
        return {"kind": kind, "keys": list(children)}

    def _array_entry(self, path: Path, array: Array) -> Entry:
        pieces = []
        for shard in array.shards:
            if shard.size:
                new = Piece(len(self.pieces), path, array, shard)
                piece = self.pieces.setdefault((array.library, shard.identity), new)
                pieces.append({"box": shard.box, "piece": piece.number})
        return {
            "kind": "array",
            "library": array.library,
            "dtype": array.dtype,
            "shape": array.shape,
            "is_weight": array.is_weight,
            "group": array.group,
            "details": array.details,
            "pieces": pieces,
        }


def _cant_keep(path: Path, why: str) -> UsageError:
    return UsageError(f"snapshot() can't keep {name_of(path)}, which {why}.")

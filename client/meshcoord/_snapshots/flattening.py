"""Turning a rank's state into an index, and a list of the pieces of bytes that it refers to."""

from __future__ import annotations

import contextlib
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

from meshcoord._snapshots.originals import REPLACED, Originals
from meshcoord._snapshots.places import Place
from meshcoord._snapshots.values import containers, plain
from meshcoord._snapshots.values.arrays import Array, Entry, Shard, describe, library
from meshcoord._snapshots.values.containers import Container, Path, name_of
from meshcoord._snapshots.values.stateful import Role, Stateful
from meshcoord._snapshots.values.walking import as_stateful
from meshcoord_protocol.errors import UnsupportedState

# The entries of the state as the script made it, by the repr of each value's path.
Start = Mapping[str, Entry]

_DEEPEST, _MOST_BYTES_HELD = 64, 2**20
_UNASKED = "unasked"
_MODEL_MEMORY = "meshcoord._snapshots.torch.model_memory"
_LEAVES = (
    "Leaves must be tensors, arrays, bytes, generators or plain Python data; other objects need "
    "state_dict() and load_state_dict(), or give their state in their place"
)


@dataclass
class Piece:
    number: int
    # Of the first array that has it.
    path: Path
    array: Array
    shard: Shard
    role: Role = Role.DATA
    changes_only_in_step: bool = False


class Flattened:
    """Every entry has a `kind`. These keys are there only where they are true, or not empty:

    role: the highest Role of all that it holds.
    needs_template: it, or something in it, can't be made again without the script's own.
    has_changed: its kind, shape or length isn't that with which the script began.
    deleted: the keys that it had then, and has no more.
    original: what has become of the value with which the script began, as `originals.py` names it.
    same: a number that it shares with the other entries of one container.
    """

    def __init__(self, state: Any) -> None:
        # By the repr of each value's path.
        self.entries: dict[str, Entry] = {}
        self.pieces: dict[Hashable, Piece] = {}
        self.objects: list[Any] = []
        self._state = state
        # The arrays that the script has put into the state itself.
        self._loose: dict[str, Any] = {}
        # Each container is held, or another could come to have its id.
        self._containers: dict[int, tuple[Any, Entry]] = {}

    def add(self, place: Place, value: Any, start: Start | None = None) -> Entry:
        if len(place.path) > _DEEPEST:
            raise _cant_keep(place.path[:4], f"is nested over {_DEEPEST} deep, or contains itself")
        key = repr(place.path)
        before = start.get(key) if start else None
        if before and before["kind"] == _UNASKED:
            start = None
        try:
            stateful = as_stateful(value)
        except ValueError as why:
            raise _cant_keep(place.path, str(why)) from None
        if plain.is_scalar(value):
            entry = {"kind": "plain", "value": value}
        elif stateful:
            entry = self._object(place, stateful, start)
        else:
            entry = self._value(place, value, start)
        if stateful and before and before.get("class", entry["class"]) != entry["class"]:
            entry |= {"has_changed": True, "original": REPLACED}
        if start and (not before or _outline(before) != _outline(entry)):
            entry["has_changed"] = True
            if before and (gone := _without(before.get("keys", []), entry.get("keys", []))):
                entry["deleted"] = gone
        self.entries[key] = entry
        return entry

    def mark_replaced(self, originals: Originals) -> None:
        memory = {piece.array.memory for piece in self.pieces.values()}
        for key, fate in originals.set_aside(self._containers, memory, self._loose):
            self.entries.get(key, {})["original"] = fate

    def with_nan(self, roles: Iterable[Role]) -> list[str]:
        """The names of the arrays in these roles that have a NaN."""
        roles, by_library = set(roles), defaultdict(list)
        for piece in self.pieces.values():
            if piece.role in roles and piece.array.has_floats and piece.shard.data is not None:
                by_library[piece.array.library].append(piece)
        found = []
        for name, pieces in by_library.items():
            answers = library(name).have_nan([piece.shard.data for piece in pieces])
            found += [
                name_of(piece.path) for piece, has in zip(pieces, answers, strict=True) if has
            ]
        return found

    def _object(self, place: Place, stateful: Stateful, start: Start | None) -> Entry:
        self.objects.append(stateful.wrapped)
        entry = self.add(place.inside(stateful), stateful.state(), start)
        entry |= {"object": stateful.notes(self._state), "class": type(stateful.wrapped).__name__}
        if stateful.is_of_model:
            entry["role"] = max(entry.get("role", Role.DATA), stateful.role(()))
        return entry

    def _value(self, place: Place, value: Any, start: Start | None) -> Entry:
        try:
            if array := describe(value):
                if not place.owner:
                    self._loose[repr(place.path)] = value
                return self._array(place, array)
            if type(value) is not tuple:
                with contextlib.suppress(plain.NotPlain):
                    return {"kind": "plain", "value": plain.encode(value)}
            container = containers.take_apart(value)
        except ValueError as why:
            return self._refuse(place.path, str(why))
        if not container:
            return self._refuse(place.path, f"is a {type(value).__qualname__}. {_LEAVES}")
        entry = self._container(place, container, start)

        if container.static:
            self._note_static(entry, container.static, start and start.get(repr(place.path)))
        _, first = self._containers.setdefault(id(value), (value, entry))
        if first is not entry:
            entry["same"] = first.setdefault("same", len(self.entries))
        if container.needs_template:
            entry["needs_template"] = True
            before = start.get(repr(place.path), {}) if start else entry
            if _template_of(before) != _template_of(entry) and not container.is_one_value:
                raise _cant_keep(
                    place.path,
                    f"is a {type(value).__qualname__} that wasn't there when restore() was called, "
                    "and that only the script can make. Put it there first, or use plain data, "
                    "a dataclass or an object with state_dict() in its place",
                )
        return entry

    def _note_static(self, entry: Entry, static: dict[str, Any], before: Any) -> None:
        """Only what training has changed is kept, so an edit of the rest stays."""
        if before and (first := before.get("static", static)) != static:
            changed = {key for key in first | static if first.get(key, {}) != static.get(key, {})}
            entry["details"]["static"] = {key: static.get(key, {}) for key in sorted(changed)}

    def _container(self, place: Place, container: Container, start: Start | None) -> Entry:
        children = container.children
        entry: Entry = {
            "kind": container.kind,
            "family": container.family,
            "details": container.details,
        }
        if container.is_sequence:
            entry["length"] = len(children)
            if plain.are_scalars(children.values()):
                return entry | {"value": list(children.values())}
        if container.is_one_value:
            entry["is_one_value"], start = True, None
        try:
            entry["keys"] = list(map(plain.encode, children))
        except plain.NotPlain as kind:
            return self._refuse(place.path, f"has a key that is a {kind}")
        for key, child in children.items():
            its = self.add(place.of(key), child, start)
            if its.get("role", Role.DATA) > entry.get("role", Role.DATA):
                entry["role"] = its["role"]
            if "needs_template" in its or "object" in its:
                entry["needs_template"] = True
        return entry

    def _array(self, place: Place, array: Array) -> Entry:
        is_owned = bool(place.owner and place.owner.owns(place.within, array))
        role, pieces = self._role(place, array), []
        owner = place.owner
        is_stepped = owner.changes_only_in_step(place.within) if owner else array.is_parameter
        for shard in array.shards:
            if shard.size:
                new = Piece(len(self.pieces), place.path, array, shard)
                piece = self.pieces.setdefault((array.library, shard.identity), new)
                piece.role = max(piece.role, role)
                piece.changes_only_in_step |= is_stepped and array.library == "torch"
                pieces.append({"box": shard.box, "piece": piece.number})
        entry = {
            "kind": "array",
            "library": array.library,
            "dtype": array.dtype,
            "shape": array.shape,
            "group": array.group,
            "details": array.details,
            "pieces": pieces,
            "role": role,
            "memory": array.memory,
        }
        if is_owned:
            entry["is_owned"] = True
        if is_owned or array.group is not None or array.is_immutable:
            entry["needs_template"] = True
        return entry

    def _role(self, place: Place, array: Array) -> Role:
        role = place.owner.role(place.within) if place.owner else Role.LOOSE
        if role is Role.WEIGHT or array.is_parameter:
            return Role.WEIGHT
        # A lone number is more likely a loss than a weight.
        if not array.has_floats or all(length == 1 for length in array.shape):
            return Role.DATA
        if place.is_in_model:
            return role
        is_spread = role is not Role.DATA and array.group is not None
        return Role.WEIGHT if is_spread or self._is_of_model(array) else role

    def _is_of_model(self, array: Array) -> bool:
        return array.library == "torch" and array in self._models_memory

    @cached_property
    def _models_memory(self) -> Any:
        return import_module(_MODEL_MEMORY).ModelMemory()

    def _refuse(self, path: Path, why: str) -> Entry:
        raise _cant_keep(path, why) from None


class Survey(Flattened):
    """The state as restore() is given it. It may have placeholders, and objects not to be asked."""

    def __init__(self, state: Any) -> None:
        super().__init__(state)
        self.originals = Originals()
        # Counts objects and large arrays. Holding their container would keep them from being freed.
        self._costly = 0
        if model_memory := sys.modules.get(_MODEL_MEMORY):
            model_memory.look_again()

    def _object(self, place: Place, stateful: Stateful, start: Start | None) -> Entry:
        stateful.watch()
        self._costly += 1
        named = {"class": type(stateful.wrapped).__name__}
        if not stateful.is_safe_to_ask:
            return {"kind": _UNASKED} | named
        return self.add(place.inside(stateful), stateful.state()) | named

    def _value(self, place: Place, value: Any, start: Start | None) -> Entry:
        key, costly = repr(place.path), self._costly
        with contextlib.suppress(ValueError):
            if array := describe(value):
                if sum(shard.size for shard in array.shards) > _MOST_BYTES_HELD:
                    self._costly += 1
                if not place.owner:
                    self.originals.add_array(key, value, array)
            elif not place.owner and len(place.path) > 1 and not isinstance(value, tuple):
                self.originals.containers[key] = value
        entry = super()._value(place, value, start)
        if self._costly > costly or "family" not in entry:
            self.originals.containers.pop(key, None)
        return entry

    def _note_static(self, entry: Entry, static: dict[str, Any], before: Any) -> None:
        entry["static"] = static

    def _is_of_model(self, array: Array) -> bool:
        return False  # It isn't worth the search.

    def _refuse(self, path: Path, why: str) -> Entry:
        return {"kind": _UNASKED}


def _template_of(entry: Entry) -> tuple[Any, ...]:
    """What tells one that the script must make from another."""
    details = entry.get("details", {})
    return entry.get("kind"), *(details.get(key) for key in ("class", "factory", "code"))


def _outline(entry: Entry) -> tuple[Any, ...]:
    return tuple(entry.get(key) for key in ("kind", "dtype", "shape", "length", "keys"))


def _without(keys: list[Any], others: list[Any]) -> list[Any]:
    present = set(map(repr, others))
    return [key for key in keys if repr(key) not in present]


def _cant_keep(path: Path, why: str) -> UnsupportedState:
    return UnsupportedState(f"snapshot() can't keep {name_of(path)}, which {why}.")

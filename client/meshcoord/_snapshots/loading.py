"""Matching a saved snapshot to the script's state. Nothing changes until all is known to fit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from meshcoord._snapshots.array_loading import ArrayLoading
from meshcoord._snapshots.places import ABSENT, Load, Place
from meshcoord._snapshots.reading import Found, SavedSnapshot
from meshcoord._snapshots.values import containers
from meshcoord._snapshots.values.containers import PYTREE_NODE, Path, key_from_json
from meshcoord._snapshots.values.stateful import Stateful, as_stateful

_NOT_SAVED = "is in the script's state, and the snapshot has no such array"
_OPTIMIZERS_KEYS = {"state", "param_groups"}


@dataclass
class Findings:
    """About one object's state, or the whole of it."""

    # The values that stay as the script made them.
    left: list[Path] = field(default_factory=list)
    # Weights that an object has now and hadn't then. It may do without them, or refuse to.
    unsaved: list[Place] = field(default_factory=list)
    has_weights: bool = False


class Loading:
    def __init__(self, saved: SavedSnapshot, in_place: bool) -> None:
        self.findings = Findings()
        # Where the script has given an optimizer's state dict, which isn't the optimizer's memory.
        self.bare_optimizers: list[Path] = []
        self._saved = saved
        self._in_place = in_place
        self._arrays = ArrayLoading(saved, in_place)

    def prepare(self, place: Place, live: Any) -> Load | None:
        """How to restore one value, or None to leave it. Raises SnapshotMismatch."""
        if stateful := as_stateful(live):
            return self._object(Place(place.path, stateful), stateful)
        found = self._find(place)
        kinds = {(entry["kind"], "keys" in entry) for entry in found.entries.values()}
        if len(kinds) != 1:
            return self._leave(place)
        [(kind, has_children)] = kinds
        if kind == "array":
            self.findings.has_weights |= found.first["is_weight"]
            return self._arrays.prepare(place, live, found) or self._leave(place)
        if not (has_children and containers.take_apart(live)):
            self._note_unsaved(place, live)
        return (self._container if has_children else self._plain)(place, live, found)

    def _find(self, place: Place) -> Found:
        saved = self._saved
        return saved.find(place.path, saved.counterparts if place.is_in_model else saved.ranks)

    def _leave(self, place: Place) -> Load | None:
        self.findings.left.append(place.path)
        return None

    def _note_unsaved(self, place: Place, live: Any) -> None:
        for weight in _weights_in(place, live):
            if place.is_fixed:
                raise weight.mismatch(_NOT_SAVED)
            self.findings.unsaved.append(weight)

    def _object(self, place: Place, stateful: Stateful) -> Load | None:
        found = self._find(place)
        notes = found.first.get("notes") if found else None
        if why := stateful.why_unfit(notes):
            raise place.mismatch(why)
        outer, self.findings = self.findings, Findings()
        load = self.prepare(place, stateful.state())
        inner, self.findings = self.findings, outer
        # Half of a loader's state is worse than none. Half of a model's is not.
        if not load or (inner.left and not inner.has_weights):
            return self._leave(place)
        outer.left += inner.left
        outer.has_weights |= inner.has_weights

        def load_object() -> Any:
            state = load()
            try:
                stateful.load(state, notes if self._saved.ours else None)
            except (KeyError, ValueError, RuntimeError) as error:
                if inner.unsaved:
                    raise inner.unsaved[0].mismatch(_NOT_SAVED) from error
                if isinstance(error, stateful.refusals):
                    raise place.mismatch(f"refuses its saved state: {error}") from error
                raise
            return stateful.wrapped

        return load_object

    def _plain(self, place: Place, live: Any, found: Found) -> Load | None:
        if not found.is_on_all or len({repr(e["value"]) for e in found.entries.values()}) > 1:
            return self._leave(place)
        kind, value = found.first["kind"], found.first["value"]
        if containers.is_sequence(kind):
            return lambda: self._remake(place, kind, dict(enumerate(value)), live)
        return _constant(complex(*value) if kind == "complex" else value)

    def _container(self, place: Place, live: Any, found: Found) -> Load | None:
        kind, entries = found.first["kind"], found.entries.values()
        is_sequence, is_node = containers.is_sequence(kind), kind == PYTREE_NODE
        ranks_with = Counter(key_from_json(key) for entry in entries for key in entry["keys"])
        on_all = {key for key, ranks in ranks_with.items() if ranks == len(entries)}
        if is_sequence and on_all != ranks_with.keys():
            return self._leave(place)
        live_kind, children = containers.take_apart(live) or ("", {})
        if is_node and live_kind != kind:
            raise place.mismatch("is a pytree node in the snapshot, but not in the script")
        if children.keys() == _OPTIMIZERS_KEYS and not place.owner:
            self.bare_optimizers.append(place.path)

        loads: dict[Hashable, Load] = {}
        for key in ranks_with:
            child, its_place = children.get(key, ABSENT), place.of(key)
            must_be_there = is_node or (place.owner and its_place.is_fixed)
            if child is ABSENT and key in on_all and must_be_there:
                raise its_place.mismatch("is in the snapshot, but not in the script's state")
            if load := self.prepare(its_place, child):
                loads[key] = load
            elif child is not ABSENT:
                loads[key] = _constant(child)
            elif live is ABSENT or is_sequence:
                return None  # It can't be made in part.
        for key in (key for key in children if key not in ranks_with):
            self._note_unsaved(its_place := place.of(key), children[key])
            if is_node or (its_place.is_fixed and not is_sequence):
                self._leave(its_place)
                loads[key] = _constant(children[key])
        return lambda: self._remake(place, kind, {key: load() for key, load in loads.items()}, live)

    def _remake(self, place: Place, kind: str, children: dict[Any, Any], live: Any) -> Any:
        # An object's state dict may hold the object's own lists.
        return containers.remake(kind, children, live, self._in_place and not place.owner)


def _constant(value: Any) -> Load:
    return lambda: value


def _weights_in(place: Place, live: Any) -> Iterator[Place]:
    if stateful := as_stateful(live):
        yield from _weights_in(place, stateful.state())
    elif array := place.describe(live):
        yield from [place] if array.is_weight else []
    elif container := containers.take_apart(live):
        for key, child in container[1].items():
            yield from _weights_in(place.of(key), child)

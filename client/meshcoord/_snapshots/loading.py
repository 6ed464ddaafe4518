"""Matching a saved snapshot to the script's state. Nothing changes until all is known to fit."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from typing import Any

from meshcoord._snapshots.array_loading import ArrayLoading, Load
from meshcoord._snapshots.errors import Misfit, Unrestorable
from meshcoord._snapshots.originals import REPLACED
from meshcoord._snapshots.places import Place
from meshcoord._snapshots.reading import Found, SavedSnapshot
from meshcoord._snapshots.source import SavedRank
from meshcoord._snapshots.values import containers, plain
from meshcoord._snapshots.values.arrays import Entry, describe
from meshcoord._snapshots.values.containers import ATTRIBUTES, Container, Path, name_of
from meshcoord._snapshots.values.stateful import Role, Saved, Stateful
from meshcoord._snapshots.values.walking import as_stateful, has_state_dict, leaves
from meshcoord_protocol.errors import SnapshotMismatch

# Where the script has no value yet, as an optimizer has no state before its first step.
ABSENT: Any = object()

_NOT_SAVED = "is in the script's state, and the snapshot has no such array"
_NOT_LIVE = "is in the snapshot, but not in the script's state"
_OPTIMIZERS_KEYS = {"state", "param_groups"}


class Loading:
    """`prepare` raises SnapshotMismatch if the script has changed, and Unrestorable otherwise."""

    def __init__(self, saved: SavedSnapshot, state: Any, in_place: bool, is_writers: bool) -> None:
        """`is_writers` is whether the snapshot was taken of this very state, in this process."""
        # The values that stay as the script made them.
        self.left: list[Path] = []
        # After a resize: those that are restored, and might mean something else now.
        self.carried: list[Path] = []
        # Those that come back as new values, since the script has other uses for its own.
        self.replaced: list[Path] = []
        self.warnings: list[str] = []
        self._saved = saved
        self._state = state
        self._in_place = in_place
        self._is_writers = is_writers
        self._arrays = ArrayLoading(saved, in_place)
        # For each of the script's containers, the saved one that it gets.
        self._filled: dict[int, Hashable] = {}
        # For each container that was kept in several places, how to restore it in each.
        self._same: dict[Hashable, list[Load]] = defaultdict(list)

    def prepare(self, place: Place, live: Any, among: Sequence[SavedRank]) -> Load | None:
        """How to restore one value from what these ranks had, or None to leave it."""
        found = self._saved.find(place.path, among)
        if found.role:
            found = self._saved.of_counterparts(found) or found
        with self._blaming(place, found):
            if stateful := as_stateful(live):
                if stateful.is_first_ranks:
                    found = self._saved.find(place.path, among[:1])
                return self._object(place.inside(stateful), stateful, found)
            if "object" in found.first and not place.owner and not isinstance(live, dict):
                self.warnings.append(
                    f"{name_of(place.path)} was an object with a state dict, and the script has "
                    "none there now. It comes back as that state dict."
                )
            is_inner = self.replaced and self.replaced[-1] == place.path[: len(self.replaced[-1])]
            if found.first.get("original") == REPLACED and not is_inner:
                self.replaced.append(place.path)
            return self._value(place, live, found)

    def close(self) -> None:
        self._arrays.close()
        for same in self._same.values():
            same.clear()

    @contextlib.contextmanager
    def _blaming(self, place: Place, found: Found) -> Iterator[None]:
        try:
            yield
        except Misfit as misfit:
            why = f"{name_of(place.path)} {misfit}"
            if misfit.came_in_training or self._has_changed(found) or not self._saved.ours:
                raise Unrestorable(why) from None
            raise SnapshotMismatch(f"the snapshot doesn't fit the script: {why}.") from None

    def _has_changed(self, found: Found) -> bool:
        return self._is_writers or (bool(found) and "has_changed" in found.first)

    def _leave(self, place: Place, found: Found) -> Load | None:
        if self._saved.of_counterparts(found).role >= self._saved.least_weight:
            raise Unrestorable(
                f"{name_of(place.path)} differed between the old ranks, so on this mesh only part "
                "of the model or its optimizer could be restored"
            )
        self.left.append(place.path)
        return None

    def _object(self, place: Place, stateful: Stateful, found: Found) -> Load | None:
        entry, is_own = found.first, bool(self._saved.ours)
        kind = type(stateful.wrapped).__name__
        if "original" in entry and entry.get("class", kind) != kind:
            raise Misfit(f"had become {entry['class']}, and is {kind} in the script")
        if caveat := stateful.expect(Saved(entry.get("object", {}), is_own, self._state)):
            self.warnings.append(f"{name_of(place.path)} {caveat}")
        has_weights = found.role >= self._saved.least_weight
        must_ask = "needs_template" in entry or (has_weights and not is_own)
        own = stateful.state() if stateful.is_safe_to_ask or must_ask else ABSENT
        already_left = len(self.left)
        load = self._value(place, own, found)
        # Half of a loader's state is worse than none. A model can do without a rank's counter.
        if not load or (len(self.left) > already_left and not has_weights):
            del self.left[already_left:]
            return self._leave(place, found)

        def load_object() -> Any:
            state = load()
            with self._blaming(place, found):
                stateful.load(state)
            return stateful.wrapped

        return load_object

    def _value(self, place: Place, live: Any, found: Found) -> Load | None:
        entry = found.first
        kinds = {(e["kind"], "keys" in e, e.get("length")) for e in found.entries.values()}
        if len(kinds) > 1:
            return self._leave(place, found)
        if entry["kind"] == "array":
            is_buffer = place.is_in_model and entry["role"] < Role.WEIGHT
            may_differ = self._has_changed(found) or (is_buffer and not self._saved.knows_start)
            load = self._arrays.prepare(place, live, found, may_differ)
            return load or self._leave(place, found)
        if "keys" in entry:
            return self._container(place, live, found)
        if len({_comparable(each) for each in found.entries.values()}) > 1:
            return self._leave(place, found)
        if place.is_fixed and not self._has_changed(found):
            self._check_holds_no_weight(place, live)
        if "family" in entry:
            return self._remake(place, live, found, dict(enumerate(map(_constant, entry["value"]))))
        return _constant(plain.decode(entry["value"]))

    def _container(self, place: Place, live: Any, found: Found) -> Load | None:
        entry, ranks_with = found.first, found.ranks_by_key()
        children = self._children_of(place, live, found)
        share = place.owner.share(place.within) if place.owner else None
        loads: dict[Hashable, Load] = {}
        already_left = len(self.left)
        for key, ranks in ranks_with.items():
            if share is not None and key not in share:
                continue
            child, its_place = children.get(key, ABSENT), place.of(key)
            its = self._saved.find(its_place.path, ranks)
            # Only some ranks have a pipeline stage's weights. The script shows which are its own.
            is_claimed = child is not ABSENT and (its.role or place.is_in_model)
            if len(ranks) < len(found.entries) and not is_claimed and share is None:
                load = self._leave(its_place, its)
            else:
                if child is ABSENT:
                    self._check_may_be_added(its_place, its, entry)
                load = self.prepare(its_place, child, ranks)
                self._note_if_carried(its_place, child, its, load)
            if load or child is not ABSENT:
                loads[key] = load or _constant(child)
            elif live is ABSENT or "length" in entry:
                del self.left[already_left:]
                return self._leave(place, found)  # It can't be made in part.
        if "is_one_value" in entry and len(self.left) > already_left:
            del self.left[already_left:]
            return self._leave(place, found)
        for key in (key for key in children if key not in ranks_with and key != ATTRIBUTES):
            if self._stays(place.of(key), children[key], found):
                self.left.append((*place.path, key))
                loads[key] = _constant(children[key])
        return self._remake(place, live, found, loads)

    def _children_of(self, place: Place, live: Any, found: Found) -> dict[Any, Any]:
        container = _as_container(live)
        if "is_one_value" in found.first:
            is_alike = container and container.kind == found.first["kind"]
            return container.children if container and is_alike and container.is_wrapper else {}
        if not container or container.is_one_value:
            if place.is_fixed and not self._has_changed(found):
                self._check_holds_no_weight(place, live)
            return {}
        if container.children.keys() == _OPTIMIZERS_KEYS and not place.owner:
            self.warnings.append(
                f"{name_of(place.path)} is an optimizer's state dict, so restore() can't reach the "
                "optimizer. Put the optimizer itself into the state, or give its load_state_dict() "
                "the restored dict."
            )
        return container.children

    def _check_may_be_added(self, place: Place, found: Found, parent: Entry) -> None:
        if place.owner and place.is_fixed and place.within[-1] != ATTRIBUTES:
            is_new = self._has_changed(found) or not self._saved.knows_start
            is_refused = not (is_new and place.owner.can_change(place.within, found.role))
        else:
            is_refused = parent["family"] == "pytree"
        if is_refused:
            with self._blaming(place, found):
                raise Misfit(_NOT_LIVE)

    def _stays(self, place: Place, live: Any, parent: Found) -> bool:
        """Of a value that the script has and the snapshot lacks."""
        entry, owner = parent.first, place.owner
        if "is_one_value" in entry or not place.is_fixed:
            return False
        is_node, was_deleted = entry["family"] == "pytree", self._was_deleted(place, parent)
        if was_deleted and not is_node and not _holds_object(live):
            if owner and not owner.can_change(place.within, owner.role(place.within)):
                raise Unrestorable(f"{name_of(place.path)} had been removed from its module")
            return False
        self._check_holds_no_weight(place, live, came_in_training=was_deleted)
        if is_node or owner:
            return True
        # An edit has added it. If we can't tell, that is likely only of the state's own keys.
        return "length" not in entry and (self._saved.knows_start or len(place.path) == 2)

    def _was_deleted(self, place: Place, parent: Found) -> bool:
        if self._is_writers or "length" in parent.first:
            return self._has_changed(parent)
        return place.path[-1] in map(plain.decode, parent.first.get("deleted", ()))

    def _check_holds_no_weight(
        self, place: Place, live: Any, came_in_training: bool = False
    ) -> None:
        for path, leaf in leaves(live, place.path) if live is not ABSENT else ():
            if _is_weight(leaf):
                with self._blaming(Place(path), Found({})):
                    raise Misfit(_NOT_SAVED, came_in_training)

    def _note_if_carried(self, place: Place, live: Any, found: Found, load: Load | None) -> None:
        """Of the values with no weights, only the outermost are named."""
        if (
            self._saved.ours
            or not load
            or found.role
            or place.is_in_model
            or ATTRIBUTES in place.path
        ):
            return
        stateful = as_stateful(live)
        while self.carried and self.carried[-1][: len(place.path)] == place.path:
            self.carried.pop()
        is_deep = place.owner and len(place.within) > 1
        if not is_deep and not (stateful and stateful.suits_any_mesh):
            self.carried.append(place.path)

    def _remake(self, place: Place, live: Any, found: Found, loads: dict[Any, Load]) -> Load:
        (rank, entry), like = next(iter(found.entries.items())), live
        if live is ABSENT:
            like = place.owner.like(place.within) if place.owner else None
        kind, details, family = entry["kind"], entry["details"], entry["family"]
        is_top = len(place.path) == 1 and not place.owner
        if is_top and isinstance(live, dict) and family == "built-in" and "length" not in entry:
            own = containers.take_apart(live)
            assert own
            kind, details = own.kind, own.details
        make = containers.family(family).maker(kind, details, like)
        identity = (rank, entry["same"]) if "same" in entry else place.path
        # An object's state dict may hold the object's own lists. Even under JAX, the script goes
        # on with the generators that it has.
        may_fill = not place.owner and (self._in_place or family == "generator")
        may_fill = may_fill and "original" not in entry
        may_fill = may_fill and self._filled.setdefault(id(live), identity) == identity

        def remake() -> Any:
            return make({key: load() for key, load in loads.items()}, may_fill)

        if "same" not in entry:
            return remake
        # Where the script has none of its own, it gets the one that it has elsewhere, if any.
        own, same = _as_container(live), self._same[identity]
        is_own = bool(own and own.kind == kind)
        same.insert(0 if is_own and may_fill else len(same), once := cache(remake))

        def share() -> Any:
            return live if is_own and once() is live else same[0]()

        return share


def _as_container(live: Any) -> Container | None:
    with contextlib.suppress(ValueError):
        return None if live is ABSENT else containers.take_apart(live)
    return None


def _constant(value: Any) -> Load:
    return lambda: value


def _comparable(entry: Entry) -> str:
    is_set = entry["kind"] in ("set", "frozenset")
    return repr(
        (sorted(map(repr, entry["value"])) if is_set else entry["value"], entry.get("details"))
    )


def _holds_object(live: Any) -> bool:
    return any(has_state_dict(leaf) for _, leaf in leaves(live))


def _is_weight(leaf: Any) -> bool:
    if stateful := as_stateful(leaf):
        return stateful.is_of_model and stateful.role(()) is not Role.DATA
    with contextlib.suppress(ValueError):
        return bool((array := describe(leaf)) and array.has_floats)
    return False

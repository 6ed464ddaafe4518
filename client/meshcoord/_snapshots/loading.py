"""Matching a saved snapshot to the script's state. Nothing changes until all is known to fit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from meshcoord._snapshots import containers, resharding
from meshcoord._snapshots.arrays import Array, Entry, describe, library
from meshcoord._snapshots.containers import Path, key_from_json, name_of
from meshcoord._snapshots.reading import SavedPiece, SavedRank, SavedSnapshot
from meshcoord._snapshots.stateful import Stateful, as_stateful
from meshcoord_protocol.errors import SnapshotMismatch

# Changes the script's value or makes a new one, and returns it.
Load = Callable[[], Any]
Entries = dict[SavedRank, Entry]
# Where the script has no value yet, as an optimizer has no state before its first step.
_ABSENT: Any = object()
_NOT_SAVED = "is in the script's state, but not in the snapshot"


class Place(NamedTuple):
    """Where a value is in the state."""

    path: Path
    # The object whose state dict it is in, if any, and its path within that.
    owner: Stateful | None = None
    within: Path = ()

    def of(self, key: Hashable) -> Place:
        return Place((*self.path, key), self.owner, (*self.within, key))

    @property
    def is_fixed(self) -> bool:
        """Whether the script decides what is here. An object may decide for itself."""
        return not self.owner or self.owner.fixes(self.within)

    @property
    def like(self) -> Any:
        return self.owner and self.owner.like(self.within)


class Loading:
    def __init__(self, saved: SavedSnapshot, in_place: bool) -> None:
        # The values that stay as the script made them.
        self.left: list[Path] = []
        self._saved = saved
        self._in_place = in_place
        self._weights_seen = 0
        # Weights that an object has now and hadn't then. It may do without them, or refuse to.
        self._unsaved: list[Path] = []
        # The script's arrays that will be loaded, and what each one's memory will get.
        self._targets: list[Any] = []
        self._contents: dict[Hashable, Hashable] = {}

    def prepare(self, place: Place, live: Any) -> Load | None:
        """How to restore one value, or None to leave it. Raises SnapshotMismatch."""
        entries = self._saved.entries(place.path)
        if stateful := as_stateful(live):
            return self._object(place.path, stateful, entries)
        kinds = {(entry["kind"], "keys" in entry) for entry in entries.values()}
        if len(kinds) != 1:
            return self._leave(place.path)
        [(kind, has_children)] = kinds
        if kind == "array":
            return self._array(place, live, entries)
        if not (has_children and containers.take_apart(live)):
            self._note_unsaved(place, live)
        return (
            self._container(place, live, entries)
            if has_children
            else self._plain(place, live, entries)
        )

    def _leave(self, path: Path) -> Load | None:
        self.left.append(path)
        return None

    def _note_unsaved(self, place: Place, live: Any) -> None:
        for path in _weights_in(place.path, live):
            if place.is_fixed:
                raise _mismatch(path, _NOT_SAVED)
            self._unsaved.append(path)

    def _object(self, path: Path, stateful: Stateful, entries: Entries) -> Load | None:
        left, weights_seen, unsaved = len(self.left), self._weights_seen, len(self._unsaved)
        load = self.prepare(Place(path, stateful), stateful.state())
        # Half of a loader's state is worse than none. Half of a model's is not.
        if not load or (self.left[left:] and self._weights_seen == weights_seen):
            del self.left[left:]
            return self._leave(path)
        notes = entries[self._saved.ours].get("notes") if self._saved.ours else None
        lacking = self._unsaved[unsaved:]

        def load_object() -> Any:
            state = load()
            try:
                stateful.load(state, notes)
            except (KeyError, ValueError, RuntimeError) as error:
                if lacking:
                    raise _mismatch(lacking[0], _NOT_SAVED) from error
                if isinstance(error, stateful.refusals):
                    raise _mismatch(path, f"refuses its saved state: {error}") from error
                raise
            return stateful.wrapped

        return load_object

    def _plain(self, place: Place, live: Any, entries: Entries) -> Load | None:
        if not self._is_on_all(entries) or len({repr(e["value"]) for e in entries.values()}) > 1:
            return self._leave(place.path)
        kind, value = (next(iter(entries.values()))[name] for name in ("kind", "value"))
        if containers.is_sequence(kind):
            return lambda: self._remake(place, kind, dict(enumerate(value)), live)
        return _constant(complex(*value) if kind == "complex" else value)

    def _container(self, place: Place, live: Any, entries: Entries) -> Load | None:
        kind = next(iter(entries.values()))["kind"]
        is_sequence, is_node = containers.is_sequence(kind), kind == containers.PYTREE_NODE
        keys = Counter(key_from_json(key) for entry in entries.values() for key in entry["keys"])
        if is_sequence and set(keys.values()) != {len(entries)}:
            return self._leave(place.path)
        live_kind, children = containers.take_apart(live) or ("", {})
        if is_node and live_kind != kind:
            raise _mismatch(place.path, "is a pytree node in the snapshot, but not in the script")

        loads: dict[Hashable, Load] = {}
        for key, ranks in keys.items():
            child = children.get(key, _ABSENT)
            if (
                child is _ABSENT
                and ranks == len(entries)
                and (is_node or (place.owner and place.of(key).is_fixed))
            ):
                raise _mismatch(
                    (*place.path, key), "is in the snapshot, but not in the script's state"
                )
            if load := self.prepare(place.of(key), child):
                loads[key] = load
            elif child is not _ABSENT:
                loads[key] = _constant(child)
            elif live is _ABSENT or is_sequence:
                return None  # It can't be made in part.
        for key in (key for key in children if key not in keys):
            self._note_unsaved(place.of(key), children[key])
            if is_node or (place.of(key).is_fixed and not is_sequence):
                self._leave((*place.path, key))
                loads[key] = _constant(children[key])
        return lambda: self._remake(place, kind, {key: load() for key, load in loads.items()}, live)

    def _remake(self, place: Place, kind: str, children: dict[Any, Any], live: Any) -> Any:
        # An object's state dict may hold the object's own lists.
        return containers.remake(kind, children, live, self._in_place and not place.owner)

    def _array(self, place: Place, live: Any, entries: Entries) -> Load | None:
        entry = next(iter(entries.values()))
        self._weights_seen += entry["is_weight"]
        if (pieces := self._one_version(place, live, entries)) is None:
            return self._leave(place.path)
        template, target = self._template(place, live, entry, pieces)
        sources = resharding.sources(self._saved, target, pieces)
        if sources is None and self._saved.ours and entry["group"] is not None:
            # The script shards it in another way than it did, on the same mesh.
            of_all = self._saved.entries(place.path, of_all=True).items()
            group = {rank: theirs for rank, theirs in of_all if theirs["group"] == entry["group"]}
            [pieces] = resharding.versions(self._saved, group)
            sources = resharding.sources(self._saved, target, pieces)
        if sources is None:
            raise _mismatch(place.path, "has a shard that the snapshot doesn't cover")
        return lambda: library(entry["library"]).load(template, entry, sources)

    def _one_version(self, place: Place, live: Any, entries: Entries) -> list[SavedPiece] | None:
        """The array's pieces, or None if it belonged to ranks that are no more."""
        # Only some ranks have a pipeline stage's weights.
        is_ours = live is not _ABSENT or place.like is not None
        is_weight = next(iter(entries.values()))["is_weight"] or (place.owner and place.is_fixed)
        if not self._is_on_all(entries) and not (is_weight and is_ours):
            return None
        if len({(e["library"], e["dtype"], tuple(e["shape"])) for e in entries.values()}) > 1:
            return None
        first, *others = resharding.versions(self._saved, entries)
        return None if others and not (place.owner and place.owner.follows_first_rank) else first

    def _template(
        self, place: Place, live: Any, entry: Entry, pieces: list[SavedPiece]
    ) -> tuple[Any, Array]:
        """The array to load into: the script's own, if that can be used."""
        ours, adapter = _described(place.path, live), library(entry["library"])
        if ours and ours.library == entry["library"] != "bytes":
            is_alike = (ours.dtype, list(ours.shape)) == (entry["dtype"], entry["shape"])
            is_fixed = ours.is_weight or place.is_fixed
            if not is_alike and is_fixed and 0 not in ours.shape:
                raise _mismatch(
                    place.path,
                    f"is {ours.dtype} {list(ours.shape)} in the script's state, but "
                    f"{entry['dtype']} {entry['shape']} in the snapshot",
                )
            may_overwrite = is_fixed and self._in_place and self._gets_one_value(ours, pieces)
            if is_alike and (may_overwrite or ours.is_immutable):
                self._targets.append(live)
                return live, ours
        try:
            template = adapter.template(entry, live if ours else place.like, self._targets)
        except ValueError as why:
            raise _mismatch(place.path, str(why)) from None
        made = adapter.describe(template)
        assert made
        return template, made

    def _gets_one_value(self, ours: Array, pieces: list[SavedPiece]) -> bool:
        """False for a tensor that the script has under two names, whose saved values differ."""
        contents = frozenset((piece.writer, piece.start) for piece in pieces)
        shards = (shard for shard in ours.shards if shard.size)
        return all(self._contents.setdefault(s.identity, contents) == contents for s in shards)

    def _is_on_all(self, entries: Entries) -> bool:
        return len(entries) == len(self._saved.ranks)


def _constant(value: Any) -> Load:
    return lambda: value


def _described(path: Path, live: Any) -> Array | None:
    try:
        return describe(live)
    except ValueError as why:
        raise _mismatch(path, str(why)) from None


def _weights_in(path: Path, live: Any) -> Iterator[Path]:
    if stateful := as_stateful(live):
        yield from _weights_in(path, stateful.state())
    elif array := _described(path, live):
        yield from [path] if array.is_weight else []
    elif container := containers.take_apart(live):
        for key, child in container[1].items():
            yield from _weights_in((*path, key), child)


def _mismatch(path: Path, why: str) -> SnapshotMismatch:
    return SnapshotMismatch(f"the snapshot doesn't fit the script: {name_of(path)} {why}.")

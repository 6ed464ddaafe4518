"""For each array that is restored: which saved one it gets, and what that is loaded into."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

from meshcoord._snapshots import resharding
from meshcoord._snapshots.errors import Misfit
from meshcoord._snapshots.originals import COPIED, MOVED
from meshcoord._snapshots.places import Place
from meshcoord._snapshots.reading import Found, SavedPiece, SavedSnapshot
from meshcoord._snapshots.values.arrays import Array, Entry, Memory, describe, library
from meshcoord._snapshots.values.stateful import Role

# Changes the script's value or makes a new one, and returns it.
Load = Callable[[], Any]


class Claims:
    """The script's memory that is being loaded into.

    Two arrays may overlap there only as they did when they were saved, which is so if both have
    moved by the same distance since.
    """

    def __init__(self) -> None:
        # By device, in order and apart: where each run starts and ends, and how far it has moved.
        self._runs: dict[str, tuple[list[int], list[int], list[int]]]
        self._runs = defaultdict(lambda: ([], [], []))

    def claim(self, now: Memory | None, then: Memory | None) -> bool:
        if not now or not then:
            return True
        starts, ends, distances = self._runs[now.device]
        first, last = bisect_right(ends, now.start), bisect_left(starts, now.end)
        distance = now.start - then.start
        if any(other != distance for other in distances[first:last]):
            return False
        starts[first:last] = [min([now.start, *starts[first:last]])]
        ends[first:last] = [max([now.end, *ends[first:last]])]
        distances[first:last] = [distance]
        return True


class ArrayLoading:
    def __init__(self, saved: SavedSnapshot, in_place: bool) -> None:
        self._saved = saved
        self._in_place = in_place
        self._claims = Claims()
        # The script's arrays that are like the saved ones, and so show the mesh.
        self._alike: list[Any] = []
        # For the arrays that were one array, or views of one, and are to be so again.
        self._same: dict[Hashable, list[tuple[Callable[[], bool], Load]]] = defaultdict(list)
        self._wholes: dict[Hashable, Load] = {}

    def prepare(self, place: Place, live: Any, found: Found, may_differ: bool) -> Load | None:
        """None if ranks had different arrays. `may_differ` is of its shape and dtype."""
        if (pieces := self._one_version(place, found, whole=not self._saved.ours)) is None:
            return None
        entry, adapter = found.first, library(found.first["library"])
        own = self._alike_or_none(place, live, entry, may_differ)
        like = live if own or not place.owner else place.owner.like(place.within)
        template = live if own else adapter.template(entry, like, self._alike)
        target = own or adapter.describe(template)
        assert target
        sources = resharding.sources(self._saved, target, pieces)
        if sources is None and self._saved.ours:
            # The mesh is the same, but the script shards it in another way.
            pieces = self._one_version(place, found, whole=True) or []
            sources = resharding.sources(self._saved, target, pieces)
        if sources is None:
            raise Misfit("has a shard that the snapshot doesn't cover")

        then = Memory(*entry["memory"]) if entry["memory"] else None
        may_write = bool(own) and self._may_write(place, target, entry, then)
        # Parameters have the first claim to their memory. The rest make theirs as they are loaded.
        is_parameter = place.is_fixed and entry["role"] == Role.WEIGHT
        if may_write and is_parameter and not self._claims.claim(target.memory, then):
            if self._saved.ours and place.owner:
                why = "shares its memory with another weight, and in the snapshot it doesn't"
                raise Misfit(why, came_in_training=True)
            may_write = False

        def is_in_place() -> bool:
            return target.is_immutable or (may_write and self._claims.claim(target.memory, then))

        @cache
        def load() -> Any:
            if is_in_place():
                return adapter.load(template, entry, sources)
            first = next((n for n, (is_own, _) in enumerate(same) if is_own()), 0)
            if first != number:
                return same[first][1]()
            if whole := then and then.is_part and self._wholes.get(_storage(entry, then)):
                return adapter.view(whole(), entry)
            new = adapter.template(entry, live, self._alike) if own else template
            new = adapter.load(new, entry, sources)
            if own and entry.get("original") == COPIED and self._claims.claim(own.memory, then):
                adapter.load(live, entry, sources)
            if own and entry.get("original") == MOVED:
                live.data = new
                return live
            return new

        identity = (frozenset(pieces), then, repr(entry["details"]), tuple(entry["shape"]))
        same = self._same[identity if then and pieces else place.path]
        number = len(same)
        same.append((is_in_place, load))
        is_plain = entry["group"] is None and "stride" not in entry["details"]
        if self._saved.ours and then and not then.is_part and is_plain:
            self._wholes.setdefault(_storage(entry, then), load)
        return load

    def close(self) -> None:
        """Break the cycles, which would keep arrays alive until the next garbage collection."""
        for same in self._same.values():
            same.clear()
        self._wholes.clear()

    def _one_version(self, place: Place, found: Found, whole: bool) -> list[SavedPiece] | None:
        """Its pieces, if these ranks had one array. With `whole`, those of their groups too."""
        entries = found.entries
        if whole and (groups := {entry["group"] for entry in entries.values()} - {None}):
            of_all = self._saved.find(place.path, self._saved.all_ranks).entries
            entries = entries | {r: e for r, e in of_all.items() if e.get("group") in groups}
        kinds = {(e.get("library"), e.get("dtype"), str(e.get("shape"))) for e in entries.values()}
        if len(kinds) > 1:
            return None
        first, *others = resharding.versions(self._saved, entries)
        any_will_do = place.owner and place.owner.follows_first_rank(place.within)
        return first if any_will_do or not others else None

    def _alike_or_none(
        self, place: Place, live: Any, entry: Entry, may_differ: bool
    ) -> Array | None:
        """The script's own array, if it has the saved one's shape and dtype."""
        try:
            own = describe(live)
        except ValueError as why:
            raise Misfit(str(why)) from None
        if not own or own.library != entry["library"] or own.library == "bytes":
            return None
        if (own.dtype, list(own.shape)) == (entry["dtype"], entry["shape"]):
            self._alike.append(live)
            return own
        is_weight = entry["role"] == Role.WEIGHT
        if (place.is_fixed or is_weight) and not may_differ and 0 not in own.shape:
            raise Misfit(
                f"is {own.dtype} {list(own.shape)} in the script's state, but "
                f"{entry['dtype']} {entry['shape']} in the snapshot"
            )
        return None

    def _may_write(self, place: Place, own: Array, entry: Entry, then: Memory | None) -> bool:
        if not self._in_place or "original" in entry:
            return False
        if place.owner:
            return "is_owned" in entry and place.owner.owns(place.within, own)
        # The script began with a part of something else, such as a row of its data, and moved on.
        now, is_loose = own.memory, own.group is None and not own.is_parameter
        was_elsewhere = now and then and now.is_part and now.in_storage != then.in_storage
        return not (self._saved.ours and is_loose and was_elsewhere)


def _storage(entry: Entry, memory: Memory) -> Hashable:
    start = memory.start - memory.offset
    return entry["library"], entry["dtype"], memory.device, start, memory.storage_size

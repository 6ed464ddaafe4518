"""For each array that is restored: which saved one it gets, and what that is loaded into."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from meshcoord._snapshots import resharding
from meshcoord._snapshots.places import ABSENT, Load, Place
from meshcoord._snapshots.reading import Found, SavedPiece, SavedSnapshot
from meshcoord._snapshots.values.arrays import Array, Entry, library


class ArrayLoading:
    def __init__(self, saved: SavedSnapshot, in_place: bool) -> None:
        self._saved = saved
        self._in_place = in_place
        # The script's arrays that will be loaded, and what each one's memory will get.
        self._targets: list[Any] = []
        self._contents: dict[Hashable, Hashable] = {}

    def prepare(self, place: Place, live: Any, found: Found) -> Load | None:
        """None if the array belonged to ranks that are no more."""
        if found.first["is_weight"]:
            found = self._saved.find(place.path, self._saved.counterparts) or found
        # Only some ranks have a pipeline stage's weights. The script shows which, by having them.
        is_claimed = live is not ABSENT and (found.first["is_weight"] or place.is_in_model)
        if not (found.is_on_all or is_claimed):
            return None
        if (pieces := self._one_version(place, found, whole=not self._saved.ours)) is None:
            return None

        entry = found.first
        template, target = self._template(place, live, entry, pieces)
        sources = resharding.sources(self._saved, target, pieces)
        if sources is None and self._saved.ours:
            # The mesh is the same, but the script shards it in another way.
            pieces = self._one_version(place, found, whole=True) or []
            sources = resharding.sources(self._saved, target, pieces)
        if sources is None:
            raise place.mismatch("has a shard that the snapshot doesn't cover")
        return lambda: library(entry["library"]).load(template, entry, sources)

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

    def _template(
        self, place: Place, live: Any, entry: Entry, pieces: list[SavedPiece]
    ) -> tuple[Any, Array]:
        """The array to load into: the script's own, if that can be used."""
        ours, adapter = place.describe(live), library(entry["library"])
        if ours and ours.library == entry["library"] != "bytes":
            is_alike = (ours.dtype, list(ours.shape)) == (entry["dtype"], entry["shape"])
            is_fixed = ours.is_weight or place.is_fixed
            if not is_alike and is_fixed and 0 not in ours.shape:
                raise place.mismatch(
                    f"is {ours.dtype} {list(ours.shape)} in the script's state, but "
                    f"{entry['dtype']} {entry['shape']} in the snapshot"
                )
            may_overwrite = is_fixed and self._in_place and self._gets_one_value(ours, pieces)
            if is_alike and (may_overwrite or ours.is_immutable):
                self._targets.append(live)
                return live, ours
        like = live if ours else place.owner and place.owner.like(place.within)
        try:
            template = adapter.template(entry, like, self._targets)
        except ValueError as why:
            raise place.mismatch(str(why)) from None
        made = adapter.describe(template)
        assert made
        return template, made

    def _gets_one_value(self, ours: Array, pieces: list[SavedPiece]) -> bool:
        """False for a tensor that the script has under two names, whose saved values differ."""
        contents = frozenset((piece.writer, piece.start) for piece in pieces)
        shards = (shard for shard in ours.shards if shard.size)
        return all(self._contents.setdefault(s.identity, contents) == contents for s in shards)

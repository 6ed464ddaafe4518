"""One saved snapshot, as a restoring rank reads it."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from meshcoord._snapshots.source import SavedRank, SnapshotSource, Span
from meshcoord._snapshots.values import plain
from meshcoord._snapshots.values.arrays import Box, Entry, Source, overlap
from meshcoord._snapshots.values.containers import Path
from meshcoord._snapshots.values.stateful import Role


class SavedPiece(NamedTuple):
    box: Box
    writer: SavedRank
    start: int
    size: int

    @property
    def checksums(self) -> tuple[int, ...]:
        blocks = self.writer.blocks
        first, last = (
            bisect_left(blocks.starts, at) for at in (self.start, self.start + self.size)
        )
        return blocks.checksums[first:last]

    def read(self) -> memoryview:
        assert self.writer.view
        return self.writer.view[self.start :][: self.size]


@dataclass
class Found:
    """What some ranks had at one path."""

    entries: dict[SavedRank, Entry]

    def __bool__(self) -> bool:
        return bool(self.entries)

    @property
    def first(self) -> Entry:
        return next(iter(self.entries.values()))

    @property
    def role(self) -> Role:
        return Role(max((entry.get("role", 0) for entry in self.entries.values()), default=0))

    def ranks_by_key(self) -> dict[Hashable, list[SavedRank]]:
        """For a container."""
        ranks_with = defaultdict(list)
        for rank, entry in self.entries.items():
            for key in entry["keys"]:
                ranks_with[plain.decode(key)].append(rank)
        return dict(ranks_with)


class SavedSnapshot:
    def __init__(
        self, source: SnapshotSource, host_rank: int, local_rank: int, header: dict[str, Any]
    ) -> None:
        """`header` has this rank and its job's layout, as an index does."""
        self._source = source
        self._header = header
        self._ranks: dict[tuple[int, int], SavedRank | None] = {}
        self._wanted: dict[SavedRank, list[Span]] = defaultdict(list)

        ours = self._rank(host_rank, local_rank) if host_rank < source.hosts else None
        if not ours or ours.index["rank"] != header["rank"]:
            ours = next((r for r in self.all_ranks if r.index["rank"] == header["rank"]), None)
        # What this very rank wrote. None after a resize, when a rank's number means something else.
        self.ours = ours if ours and ours.index["layout"] == header["layout"] else None

    @cached_property
    def all_ranks(self) -> list[SavedRank]:
        ranks = []
        for host_rank in range(self._source.hosts):
            first = self._needed_rank(host_rank, 0)
            ranks += [self._needed_rank(host_rank, local_rank) for local_rank in range(first.ranks)]
        return ranks

    @property
    def ranks(self) -> list[SavedRank]:
        """Those whose values may be this rank's."""
        return [self.ours] if self.ours else self.all_ranks

    @cached_property
    def _counterparts(self) -> set[SavedRank]:
        """Those that had this rank's place along each axis whose size is unchanged.

        They had the same share of a model that the script splits by hand.
        """
        now = self._header
        before = self.ranks[0].index["axes"]
        kept = [axis for axis in now["coords"] if before.get(axis) == now["axes"][axis]]
        alike = [
            rank
            for rank in self.ranks
            if all(rank.index["coords"].get(axis) == now["coords"][axis] for axis in kept)
        ]
        return set(alike or self.ranks)

    @cached_property
    def knows_start(self) -> bool:
        """Whether its entries say what had changed since the script began."""
        return all(rank.index["knows_start"] for rank in self.ranks)

    @cached_property
    def least_weight(self) -> Role:
        """The lowest role that must be restored whole. Loose floats must, if we know no more."""
        has_weights = any(rank.index["has_weights"] for rank in self.ranks)
        return Role.BUFFER if has_weights else Role.LOOSE

    def of_counterparts(self, found: Found) -> Found:
        return Found({r: entry for r, entry in found.entries.items() if r in self._counterparts})

    def find(self, path: Path, among: Sequence[SavedRank]) -> Found:
        key = repr(path)
        entries = {r: r.index["entries"][key] for r in among if key in r.index["entries"]}
        return Found(entries)

    def pieces(self, rank: SavedRank, entry: Entry) -> list[SavedPiece]:
        pieces = []
        for piece in entry["pieces"]:
            place, box = rank.index["places"][piece["piece"]], tuple(map(tuple, piece["box"]))
            if "start" in place:
                pieces.append(SavedPiece(box, rank, place["start"], place["size"]))
            else:
                writer = self._needed_rank(rank.host_rank, place["writer"])
                pieces.append(
                    SavedPiece(box, writer, writer.starts_by_key[place["key"]], place["size"])
                )
        return pieces

    def want(self, piece: SavedPiece, box: Box) -> Source:
        """Note that the piece's rows within this box are needed. `fetch` makes them readable."""
        start, size = piece.start, piece.size
        if box:
            (first, rows), (first_wanted, wanted) = piece.box[0], overlap(piece.box, box)[0]
            start, size = start + (first_wanted - first) * size // rows, wanted * size // rows
        self._wanted[piece.writer].append((start, start + size))
        return Source(piece.box, piece.read)

    def fetch(self) -> None:
        for rank, spans in self._wanted.items():
            rank.view = self._source.read(rank, spans)

    def release(self) -> None:
        """Let go of all that has been fetched."""
        while self._wanted:
            self._wanted.popitem()[0].view = None

    def _needed_rank(self, host_rank: int, local_rank: int) -> SavedRank:
        rank = self._rank(host_rank, local_rank)
        assert rank
        return rank

    def _rank(self, host_rank: int, local_rank: int) -> SavedRank | None:
        if (host_rank, local_rank) not in self._ranks:
            self._ranks[host_rank, local_rank] = self._source.rank(host_rank, local_rank)
        return self._ranks[host_rank, local_rank]

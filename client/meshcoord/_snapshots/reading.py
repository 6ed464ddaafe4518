"""One saved snapshot, as a restoring rank reads it through its agent."""

from __future__ import annotations

import json
import mmap
import os
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from meshcoord._agent_link import AgentLink
from meshcoord._snapshots.values.arrays import Box, Entry, Source, overlap
from meshcoord._snapshots.values.containers import Path
from meshcoord_protocol.errors import Error
from meshcoord_protocol.memory import huge_pages
from meshcoord_protocol.snapshots import Blocks, Fetch, Fetched, PartId


class Unreadable(Error):
    """The snapshot is damaged or out of reach."""


@dataclass(eq=False)
class SavedRank:
    """What one rank wrote."""

    part: PartId
    local_rank: int
    # How many ranks its host had.
    ranks: int
    blocks: Blocks
    index: dict[str, Any]
    view: memoryview | None = None

    @cached_property
    def starts_by_key(self) -> dict[int, int]:
        return {place["key"]: place["start"] for place in self.index["places"] if "start" in place}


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
    is_on_all: bool

    def __bool__(self) -> bool:
        return bool(self.entries)

    @property
    def first(self) -> Entry:
        return next(iter(self.entries.values()))


class SavedSnapshot:
    def __init__(self, agent: AgentLink, first: PartId, host_rank: int, header: dict[str, Any]):
        """`header` has this rank and its job's layout, as an index does."""
        self._agent = agent
        self._first = first
        self._header = header
        self._ranks: dict[tuple[int, int], SavedRank] = {}
        self._wanted: dict[SavedRank, list[tuple[int, int]]] = defaultdict(list)

        ours = self._rank(host_rank, agent.local_rank) if host_rank < first.hosts else None
        if not ours or ours.index["rank"] != header["rank"]:
            ours = next((r for r in self.all_ranks if r.index["rank"] == header["rank"]), None)
        # What this very rank wrote. None after a resize, when a rank's number means something else.
        self.ours = ours if ours and ours.index["layout"] == header["layout"] else None

    @cached_property
    def all_ranks(self) -> list[SavedRank]:
        ranks = []
        for host_rank in range(self._first.hosts):
            first = self._needed_rank(host_rank, 0)
            ranks += [self._needed_rank(host_rank, local_rank) for local_rank in range(first.ranks)]
        return ranks

    @property
    def ranks(self) -> list[SavedRank]:
        """Those whose values may be this rank's."""
        return [self.ours] if self.ours else self.all_ranks

    @cached_property
    def counterparts(self) -> list[SavedRank]:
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
        return alike or self.ranks

    def find(self, path: Path, among: list[SavedRank]) -> Found:
        key = repr(path)
        entries = {r: r.index["entries"][key] for r in among if key in r.index["entries"]}
        return Found(entries, is_on_all=len(entries) == len(among))

    def pieces(self, rank: SavedRank, entry: Entry) -> list[SavedPiece]:
        pieces = []
        for piece in entry["pieces"]:
            place, box = rank.index["places"][piece["piece"]], tuple(map(tuple, piece["box"]))
            if "start" in place:
                pieces.append(SavedPiece(box, rank, place["start"], place["size"]))
            else:
                writer = self._needed_rank(rank.part.host_rank, place["writer"])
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
            starts, ends = zip(*spans, strict=True)
            with self._agent.asking(Fetch(rank.part, rank.local_rank, starts, ends)) as (reply, fd):
                _checked(reply)
                assert fd is not None
                try:
                    # Private, since torch won't take a read-only buffer.
                    rank.view = huge_pages.map_file(fd, mmap.MAP_PRIVATE)
                except OSError as error:
                    why = f"a worker can't map it: {error.strerror}. See `ulimit -v`"
                    raise Unreadable(why) from None

    def _needed_rank(self, host_rank: int, local_rank: int) -> SavedRank:
        rank = self._rank(host_rank, local_rank)
        assert rank
        return rank

    def _rank(self, host_rank: int, local_rank: int) -> SavedRank | None:
        if (host_rank, local_rank) not in self._ranks:
            part = replace(self._first, host_rank=host_rank)
            with self._agent.asking(Fetch(part, local_rank)) as (reply, fd):
                fetched = _checked(reply)
                if not (blocks := fetched.blocks) or fd is None:
                    return None
                index = json.loads(os.pread(fd, blocks.sizes[-1], blocks.starts[-2]))
            self._ranks[host_rank, local_rank] = SavedRank(
                part, local_rank, fetched.ranks, blocks, index
            )
        return self._ranks[host_rank, local_rank]


def _checked(reply: object) -> Fetched:
    assert isinstance(reply, Fetched)
    if reply.refusal:
        raise Unreadable(reply.refusal)
    return reply

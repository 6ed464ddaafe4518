"""Which saved pieces make up an array, and fill each of this rank's shards of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping

from meshcoord._snapshots.reading import SavedPiece, SavedSnapshot
from meshcoord._snapshots.source import SavedRank
from meshcoord._snapshots.values.arrays import Array, Box, Entry, Source, overlap, volume


def versions(saved: SavedSnapshot, entries: Mapping[SavedRank, Entry]) -> list[list[SavedPiece]]:
    """The different arrays that ranks had under one name, each as its pieces, in rank order.

    Each rank has an array of its own, unless that is spread over a group of ranks.
    """
    by_owner: dict[Hashable, dict[Box, SavedPiece]] = defaultdict(dict)
    for rank, entry in entries.items():
        owner = rank if entry["group"] is None else entry["group"]
        for piece in saved.pieces(rank, entry):
            by_owner[owner].setdefault(piece.box, piece)
    distinct: dict[Hashable, list[SavedPiece]] = {}
    for pieces in by_owner.values():
        contents = frozenset((box, piece.checksums) for box, piece in pieces.items())
        distinct.setdefault(contents, list(pieces.values()))
    return list(distinct.values()) or [[]]


def sources(
    saved: SavedSnapshot, target: Array, pieces: list[SavedPiece]
) -> dict[Box, list[Source]] | None:
    """None if the pieces don't cover all of the target's shards."""
    needed = {
        shard.box: [piece for piece in pieces if volume(overlap(piece.box, shard.box))]
        for shard in target.shards
        if shard.size
    }
    for box, some in needed.items():
        if sum(volume(overlap(piece.box, box)) for piece in some) != volume(box):
            return None
    return {box: [saved.want(piece, box) for piece in some] for box, some in needed.items()}

"""One host's part of one snapshot, wherever it is held."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from meshcoord_agent.snapshots.buffers import Buffer, Extent, joined
from meshcoord_protocol.errors import Error
from meshcoord_protocol.snapshots import Blocks, GetBlocks, Manifest, PartId

_EXTENT_BYTES = 4 * 2**20


class PartDropped(Error):
    pass


class Origin(Enum):
    # This host's workers wrote it.
    OWN = auto()
    # Another agent sent it here.
    COPY = auto()
    # Some or all of it was fetched for restore().
    FETCHED = auto()


@dataclass(eq=False)
class Part:
    id: PartId
    origin: Origin
    ranks: int
    # Both by local rank. A buffer has its blocks once it is written and checksummed.
    buffers: dict[int, Buffer] = field(default_factory=dict)
    blocks: dict[int, Blocks] = field(default_factory=dict)
    # All its bytes are here, and none is known to be damaged.
    is_whole: bool = False
    # Its buffers have been freed, or have gone to another part.
    is_dropped: bool = False
    # The local ranks that are restoring from it. It stays as it is until there are none.
    readers: set[int] = field(default_factory=set)

    # For one of our own. The local ranks that have written it, and when the last did.
    written: set[int] = field(default_factory=set)
    written_at: float = 0.0
    # It is one of those that all hosts copy, and this many peers are being sent it.
    is_for_copy: bool = False
    senders: int = 0

    @classmethod
    def of(cls, manifest: Manifest, origin: Origin) -> Part:
        """One that another host has described. It has no buffers yet."""
        blocks = dict(enumerate(manifest.buffers))
        return cls(manifest.part, origin, len(blocks), blocks=blocks)

    @property
    def is_written(self) -> bool:
        return len(self.written) == self.ranks

    @property
    def size(self) -> int:
        return sum(blocks.end for blocks in self.blocks.values())

    @property
    def capacity(self) -> int:
        return sum(buffer.size for buffer in self.buffers.values())

    @property
    def manifest(self) -> Manifest:
        return Manifest(self.id, tuple(self.blocks[rank] for rank in range(self.ranks)))

    def buffer(self, local_rank: int) -> Buffer:
        """For a thread that works on the part, and must give up if it is dropped."""
        if not (buffer := self.buffers.get(local_rank)):
            raise PartDropped("a newer snapshot needed its memory")
        return buffer

    def extents(self, without: Iterable[GetBlocks]) -> Iterator[Extent]:
        """Its other blocks' bytes, for a thread to send or receive."""
        left_out = {each.local_rank: set(each.blocks) for each in without}
        for local_rank in range(self.ranks):
            blocks, skipped = self.blocks[local_rank], left_out.get(local_rank, ())
            numbers = (number for number in range(len(blocks.sizes)) if number not in skipped)
            for _, first, size in joined(self.buffer(local_rank).extents(blocks, numbers)):
                for at in range(0, size, _EXTENT_BYTES):
                    yield Extent(self.buffer(local_rank), first + at, min(_EXTENT_BYTES, size - at))

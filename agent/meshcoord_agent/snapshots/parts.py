"""One host's part of one snapshot, with the memory that holds it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from meshcoord_agent.core.snapshots.parts import Origin, PartRecord
from meshcoord_agent.snapshots.buffers import Buffer, Extent, joined
from meshcoord_protocol.errors import Error
from meshcoord_protocol.snapshots import GetBlocks, Manifest

_EXTENT_BYTES = 4 * 2**20


class PartDropped(Error):
    pass


@dataclass(eq=False)
class Part(PartRecord):
    # By local rank.
    buffers: dict[int, Buffer] = field(default_factory=dict)

    @classmethod
    def of(cls, manifest: Manifest, origin: Origin) -> Part:
        """One that another host has described. It has no buffers yet."""
        blocks = dict(enumerate(manifest.buffers))
        return cls(manifest.part, origin, len(blocks), blocks=blocks)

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

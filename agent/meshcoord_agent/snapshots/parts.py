"""One host's part of one snapshot, with the memory that holds it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from meshcoord_agent.core.snapshots.parts import Origin, PartRecord
from meshcoord_agent.snapshots.buffers import Buffer, Extent, joined
from meshcoord_protocol.errors import Error
from meshcoord_protocol.snapshots import GetBlocks, Manifest


class PartDropped(Error):
    pass


@dataclass(eq=False)
class Part(PartRecord):
    # By local rank.
    buffers: dict[int, Buffer] = field(default_factory=dict)
    # For a copy: how many threads are writing it.
    receivers: int = 0

    @classmethod
    def of(cls, manifest: Manifest, origin: Origin) -> Part:
        """One that another host has described. It has no buffers yet."""
        blocks = dict(enumerate(manifest.buffers))
        sizes = {local_rank: its.end for local_rank, its in blocks.items()}
        return cls(manifest.part, origin, len(blocks), sizes, blocks)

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

    def extents(self, without: Iterable[GetBlocks]) -> Iterator[tuple[int, Extent]]:
        """Its other bytes, each with its local rank."""
        left_out = {each.local_rank: set(each.blocks) for each in without}
        for local_rank in range(self.ranks):
            buffer = self.buffer(local_rank)
            extents = [Extent(buffer, 0, self.sizes[local_rank])]
            if skipped := left_out.get(local_rank):
                blocks = self.blocks[local_rank]
                numbers = (n for n in range(len(blocks.sizes)) if n not in skipped)
                extents = joined(buffer.extents(blocks, numbers))
            yield from ((local_rank, each) for each in extents)

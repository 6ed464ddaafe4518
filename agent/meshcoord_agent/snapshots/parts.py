"""One host's part of one snapshot, wherever it is held."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from meshcoord_agent.snapshots.buffers import Buffer, Extent
from meshcoord_protocol.errors import Error
from meshcoord_protocol.snapshots import Blocks, Manifest, PartId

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

    def extents(self) -> Iterator[Extent]:
        """All its bytes, for a thread to send or receive. It gives up if the part is dropped."""
        for local_rank in range(self.ranks):
            end = self.blocks[local_rank].end
            for start in range(0, end, _EXTENT_BYTES):
                if not (buffer := self.buffers.get(local_rank)):
                    raise PartDropped("a newer snapshot needed its memory")
                yield Extent(buffer, start, min(_EXTENT_BYTES, end - start))

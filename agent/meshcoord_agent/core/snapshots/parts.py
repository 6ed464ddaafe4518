"""What a host knows of one host's part of one snapshot."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from meshcoord_protocol.snapshots import Blocks, PartId, Peer, SnapshotId

# A generation, and how often its workers have called restore().
Attempt = tuple[int, int]


def attempt_of(snapshot: SnapshotId) -> Attempt:
    return snapshot.generation, snapshot.attempt


class Origin(Enum):
    # This host's workers wrote it.
    OWN = auto()
    # Another agent sent it here.
    COPY = auto()
    # Some or all of it was fetched for restore().
    FETCHED = auto()


@dataclass(eq=False)
class PartRecord:
    id: PartId
    origin: Origin
    ranks: int
    # Both by local rank. A buffer has its size once it is written, and its blocks once checksummed.
    sizes: dict[int, int] = field(default_factory=dict)
    blocks: dict[int, Blocks] = field(default_factory=dict)
    # All its bytes are here, and none is known to be damaged.
    is_whole: bool = False
    # Its buffers have been freed, or have gone to another part.
    is_dropped: bool = False
    # It may be of the last snapshot that all hosts have, so no newer part takes its place.
    is_retained: bool = False
    # The local ranks that are restoring from it. It stays as it is until there are none.
    readers: set[int] = field(default_factory=set)

    # For one of our own. The local ranks that have written it, and when the last did.
    written: set[int] = field(default_factory=set)
    written_at: float = 0.0
    # The peers that have it from us.
    copied_to: set[Peer] = field(default_factory=set)

    @property
    def attempt(self) -> Attempt:
        return attempt_of(self.id.snapshot)

    @property
    def is_written(self) -> bool:
        return len(self.written) == self.ranks

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

"""Which part gives way to a new one.

A host keeps three parts of its own: the one being written, and the two before it. When a host is
lost, its last copy may be a step older than the survivors' last step, so they need both. Of each
host that copies to it, it keeps two: the one that is arriving, and the one before.

When copies take longer than a step, only some snapshots are copied. A host then keeps four of its
own: the one being written, the one before it, and the last two that are for copying.
"""

from __future__ import annotations

from collections.abc import Collection

from meshcoord_agent.snapshots.parts import Origin, Part
from meshcoord_protocol.snapshots import PartId, SnapshotId

COPIES_OF_EACH = 2


def most_own(stride: int) -> int:
    return 3 if stride == 1 else 4


def own_by_worth(
    parts: Collection[Part], generation: int, restored: SnapshotId | None
) -> list[Part]:
    """The parts for this host's own slots that could give way, the least needed first."""
    own = [part for part in parts if part.origin is not Origin.COPY]
    own.sort(key=lambda part: part.id)
    current = [part for part in own if part.id.snapshot.generation == generation]
    written = [part for part in current if part.is_written]
    newest = written[-1:] or [part for part in own if part.id.snapshot == restored]
    unfinished = current[current.index(written[-1]) + 1 :] if written else current
    for_copy = [part for part in written if part.is_for_copy][-COPIES_OF_EACH:]

    def worth(part: Part) -> tuple[bool, ...]:
        is_restored = part.id.snapshot == restored and len(for_copy) < COPIES_OF_EACH
        is_sent = part.senders > 0
        return (
            part in newest,
            part in unfinished,
            is_sent,
            part in for_copy,
            is_restored,
            part.is_whole,
        )

    return sorted((part for part in own if not part.readers), key=worth)


def replaced_by_copy(
    parts: Collection[Part], arriving: PartId, restored: SnapshotId | None, is_short: bool
) -> Part | None:
    """The copy whose buffers an arriving one takes, if any. `is_short` is of memory for another."""
    generation = arriving.snapshot.generation
    copies = [part for part in parts if part.origin is Origin.COPY and not part.readers]
    copies.sort(key=lambda part: (part.is_whole, part.id.snapshot == restored, part.id))
    earlier = [part for part in copies if part.id.snapshot.generation < generation]
    of_sender = [
        part
        for part in copies
        if (part.id.snapshot.generation, part.id.host_rank) == (generation, arriving.host_rank)
    ]
    if len(of_sender) >= COPIES_OF_EACH or (of_sender and not of_sender[0].is_whole):
        return min(of_sender, key=lambda part: (part.is_whole, part.id))
    # The snapshot that the generation began from is needed until a later one has been copied.
    spent = [part for part in earlier if of_sender or part.id.snapshot != restored]
    return next(iter(spent + earlier + of_sender if is_short else spent), None)

"""Which part gives way to a new one.

A host keeps three parts of its own: the one being written, and the two before it. When a host is
lost, its last copy may be a step older than the survivors' last step, so they need both. Of each
host that copies to it, it keeps two: the one that is arriving, and the one before.

When copies take longer than a step, only some snapshots are copied. A host then keeps four of its
own: the one being written, the one before it, and the last two that are for copying.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from meshcoord_agent.core.snapshots.parts import Attempt, Origin, PartRecord, attempt_of
from meshcoord_protocol.snapshots import PartId, SnapshotId

P = TypeVar("P", bound=PartRecord)

COPIES_OF_EACH = 2


def most_own(stride: int) -> int:
    return 3 if stride == 1 else 4


def own_by_worth(parts: Iterable[P], attempt: Attempt, restored: SnapshotId | None) -> list[P]:
    """The parts for this host's own slots that could give way, the least needed first."""
    own = [part for part in parts if part.origin is not Origin.COPY]
    own.sort(key=lambda part: part.id)
    current = [part for part in own if part.attempt == attempt]
    written = [part for part in current if part.is_written]
    newest = written[-1:] or [part for part in own if part.id.snapshot == restored]
    unfinished = current[current.index(written[-1]) + 1 :] if written else current
    for_copy = [part for part in written if part.is_for_copy][-COPIES_OF_EACH:]

    def worth(part: P) -> tuple[bool, ...]:
        is_restored = part.id.snapshot == restored and len(for_copy) < COPIES_OF_EACH
        is_sent = part.senders > 0
        return (
            part in newest,
            part in unfinished,
            is_sent,
            part in for_copy,
            is_restored,
            part.is_whole and not _was_passed_over(part, attempt, restored),
        )

    return sorted((part for part in own if not part.readers), key=worth)


def replaced_by_copy(
    parts: Iterable[P], arriving: PartId, restored: SnapshotId | None, is_short: bool
) -> list[P]:
    """The copies that give way to an arriving one. `is_short` is of memory for another."""
    attempt = attempt_of(arriving.snapshot)

    def worth(part: P) -> tuple[bool, bool, PartId]:
        return part.is_whole, not _was_passed_over(part, attempt, restored), part.id

    copies = sorted((p for p in parts if p.origin is Origin.COPY and not p.readers), key=worth)
    of_sender = [p for p in copies if (p.attempt, p.id.host_rank) == (attempt, arriving.host_rank)]
    if len(of_sender) >= COPIES_OF_EACH or (of_sender and not of_sender[0].is_whole):
        too_many = of_sender[: max(1, len(of_sender) + 1 - COPIES_OF_EACH)]
        return [part for part in too_many if part.id.snapshot != restored]
    earlier = [part for part in copies if part.attempt < attempt]
    earlier.sort(key=lambda part: part.id.snapshot == restored)
    # The snapshot that the attempt began from is needed until a later one has been copied.
    spent = [part for part in earlier if of_sender or part.id.snapshot != restored]
    return (spent + earlier + of_sender if is_short else spent)[:1]


def _was_passed_over(part: PartRecord, attempt: Attempt, restored: SnapshotId | None) -> bool:
    return restored is not None and part.attempt < attempt and part.id.snapshot > restored

"""Which part gives way to a new one.

To outlive a host, the job needs the settled snapshot and the one that is being copied. So a host
keeps two parts of its own, and two of each host that copies to it. While copies keep up, a new part
takes the place of the one before the settled one. If they don't, it needs a slot more.

A host that holds no copies, or only small ones, keeps a third part of its own in any case.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TypeVar

from meshcoord_agent.core.snapshots.parts import Attempt, Origin, PartRecord, attempt_of
from meshcoord_protocol.snapshots import PartId, SnapshotId

P = TypeVar("P", bound=PartRecord)

FEWEST_OWN = 2
SMALL_BYTES = 32 * 2**20


def latest(
    own: Iterable[P], attempt: Attempt, restored: SnapshotId | None
) -> tuple[list[P], list[P]]:
    """What a crash would go back to, and the parts that have been begun since."""
    own = sorted(own, key=lambda part: part.id)
    current = [part for part in own if part.attempt == attempt]
    if written := [part for part in current if part.is_written]:
        return written[-1:], current[current.index(written[-1]) + 1 :]
    return [part for part in own if part.id.snapshot == restored], current


def own_by_worth(parts: Iterable[P], attempt: Attempt, restored: SnapshotId | None) -> list[P]:
    """The parts for this host's own slots that could give way, the least needed first."""
    own = [part for part in parts if part.origin is not Origin.COPY]
    newest, unfinished = latest(own, attempt, restored)

    def worth(part: P) -> tuple[bool, bool, bool, PartId]:
        was_passed_over = restored and part.attempt < attempt and part.id.snapshot > restored
        return part in newest, part in unfinished, part.is_whole and not was_passed_over, part.id

    return sorted((part for part in own if not part.readers), key=worth)


def replaced_by_copy(
    parts: Iterable[P], arriving: PartId, kept: Collection[SnapshotId | None], is_short: bool
) -> list[P]:
    """The copies that give way to an arriving one. `is_short` is of memory for another."""
    attempt = attempt_of(arriving.snapshot)

    def is_superseded(part: P) -> bool:
        if part.id.snapshot == arriving.snapshot:
            return part.id == arriving
        is_senders = (part.attempt, part.id.host_rank) == (attempt, arriving.host_rank)
        return is_senders or part.attempt < attempt

    copies = [p for p in parts if p.origin is Origin.COPY and not p.readers and is_superseded(p)]
    spent = [part for part in copies if part.id == arriving or part.id.snapshot not in kept]
    return spent or (copies[:1] if is_short else [])

"""The parts that a host holds, and which of them are needed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic

from meshcoord_agent.core.snapshots import retention
from meshcoord_agent.core.snapshots.parts import Attempt, Origin, attempt_of
from meshcoord_agent.core.snapshots.retention import P
from meshcoord_protocol.snapshots import DiskOrder, PartId, SnapshotId, SnapshotStatus

_CURRENT_PARTS_TO_FORGET_EARLIER = 3


class Ledger(Generic[P]):
    """It only names the parts that are to give way. Its owner frees them, and calls `remove`."""

    def __init__(self) -> None:
        # The oldest first.
        self.parts: dict[PartId, P] = {}
        self.attempt: Attempt = 0, 0
        self.stride = 1
        # The snapshot that this attempt began from.
        self.restored: SnapshotId | None = None
        # The parts that are on their way to disk. A slot is kept for one, or else the workers would
        # have to wait for new memory at every write.
        self.for_disk: DiskOrder | None = None
        self.spare_slots = 0
        self._is_retaining = False

    def add(self, part: P) -> None:
        self.parts = dict(sorted({**self.parts, part.id: part}.items()))

    def remove(self, part: P) -> None:
        if not part.is_dropped:
            del self.parts[part.id]
        part.is_dropped, part.is_whole = True, False

    def retain(self) -> None:
        """Keep what is here now until `release`. A second call adds nothing to it."""
        if not self._is_retaining:
            self._is_retaining = True
            for part in self.parts.values():
                part.is_retained = part.is_written or part.origin is not Origin.OWN

    def release(self) -> None:
        self._is_retaining = False
        for part in self.parts.values():
            part.is_retained = False

    # What there is.

    def is_for_disk(self, part: P) -> bool:
        order, key = self.for_disk, part.id
        return bool(order and key.host_rank in order.host_ranks and order.is_for(key.snapshot))

    def whole(self) -> list[P]:
        """The oldest first."""
        return [part for part in self.parts.values() if part.is_whole]

    def taken(self) -> list[P]:
        """The whole parts that the workers have written in this attempt, the oldest first."""
        return [p for p in self.whole() if p.origin is Origin.OWN and p.attempt == self.attempt]

    @property
    def newest(self) -> SnapshotId | None:
        """The latest snapshot that the workers have written in this attempt."""
        written = (part.id.snapshot for part in self.parts.values() if part.is_written)
        return max((each for each in written if attempt_of(each) == self.attempt), default=None)

    def status(self, copied: Sequence[Sequence[SnapshotId]]) -> SnapshotStatus | None:
        """Our newest part, or the one before if only that has had the time to be copied.

        `copied` has, for each peer that has got any, the latest snapshots that it has got.
        """
        if not (parts := self.taken()):
            return None

        def copies(part: P) -> int:
            return sum(part.id.snapshot in each for each in copied)

        newest = parts[-1].id.snapshot.number
        shown = max((p for p in reversed(parts) if p.id.snapshot.number >= newest - 1), key=copies)
        copied_step = max(each[-1] for each in copied).step if copied else None
        return SnapshotStatus(shown.id.snapshot.step, shown.size, copies(shown), copied_step)

    # What to send.

    def next_to_copy(self, copied: SnapshotId | None) -> P | None:
        """For a peer whose latest copy is this."""
        due = [part for part in self.taken() if part.is_for_copy]
        return due[-1] if due and not (copied and due[-1].id.snapshot <= copied) else None

    def to_hand_over(self) -> list[P]:
        """Until an attempt has a snapshot of its own, we may have the only copy of another's."""
        whole = self.whole()
        needed = self.restored or (whole and whole[-1].id.snapshot)
        taken = self.taken()
        wanted = [part for part in taken[:-1] if part.is_retained] + taken[-1:]
        return wanted or [part for part in whole if part.id.snapshot == needed]

    # What gives way.

    @property
    def free_slots(self) -> int:
        """How many more parts of its own this host would like to keep."""
        return max(0, self._most_own - len(self.own_by_worth()))

    def replaced_by_own(self, is_short: bool) -> list[P]:
        """The parts that give way to one of our own. `is_short` is of memory for another."""
        own, most = self.own_by_worth(), self._most_own
        if is_short:
            most = min(most, len(own))
        return own[: max(0, len(own) + 1 - most)]

    def replaced_by_copy(self, arriving: PartId, is_short: bool) -> list[P]:
        return retention.replaced_by_copy(self._unretained(), arriving, self.restored, is_short)

    def outlived(self) -> list[P]:
        """What is left of earlier attempts, once this one has enough of its own."""
        first = self.restored.number if self.restored else 0
        enough = first + _CURRENT_PARTS_TO_FORGET_EARLIER * self.stride
        if not any(part.id.snapshot.number > enough for part in self.taken()):
            return []
        return [part for part in self.by_worth() if part.attempt < self.attempt]

    def own_by_worth(self) -> list[P]:
        return retention.own_by_worth(self._unretained(), self.attempt, self.restored)

    def by_worth(self, with_retained: bool = False) -> list[P]:
        """All that could give way, the least needed first."""
        copies = [p for p in self._unretained() if p.origin is Origin.COPY and not p.readers]
        retained = [p for p in self.parts.values() if self._stays(p) and not p.readers]
        retained.sort(key=lambda part: part.origin is not Origin.COPY)
        return [*copies, *self.own_by_worth(), *(retained if with_retained else ())]

    def _unretained(self) -> list[P]:
        return [part for part in self.parts.values() if not self._stays(part)]

    def _stays(self, part: P) -> bool:
        return part.is_retained or self.is_for_disk(part)

    @property
    def _most_own(self) -> int:
        is_taken = any(map(self.is_for_disk, self.parts.values()))
        return retention.most_own(self.stride) + (0 if is_taken else self.spare_slots)

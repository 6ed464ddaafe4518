"""The parts that a host holds, and which of them are needed."""

from __future__ import annotations

from collections import deque
from typing import Generic

from meshcoord_agent.core.snapshots import retention
from meshcoord_agent.core.snapshots.parts import Attempt, Origin, attempt_of
from meshcoord_agent.core.snapshots.retention import FEWEST_OWN, SMALL_BYTES, P
from meshcoord_protocol.snapshots import DiskOrder, PartId, SnapshotId

_CURRENT_PARTS_TO_FORGET_EARLIER = 3
# New memory is slow to take and to pin, so a slot stays until this many parts have done without it.
_PARTS_TO_GIVE_UP_A_SLOT = 8


class Ledger(Generic[P]):
    """It only names the parts that are to give way. Its owner frees them, and calls `remove`."""

    def __init__(self) -> None:
        # The oldest first.
        self.parts: dict[PartId, P] = {}
        self.attempt: Attempt = 0, 0
        # The snapshot that this attempt began from.
        self.restored: SnapshotId | None = None
        # The latest that all hosts have copied, and the number of the one that they copy next.
        self.settled: SnapshotId | None = None
        self.target = 0
        # Those of which a part has gone while it was needed.
        self.broken: set[SnapshotId] = set()
        # The parts that are on their way to disk. A slot is kept for one, or else the workers would
        # have to wait for new memory at every write.
        self.for_disk: DiskOrder | None = None
        self.spare_slots = 0
        self.gets_copies = False
        self._is_retaining = False
        self._slots_used: deque[int] = deque(maxlen=_PARTS_TO_GIVE_UP_A_SLOT)

    def add(self, part: P) -> None:
        self.parts = dict(sorted({**self.parts, part.id: part}.items()))

    def remove(self, part: P) -> None:
        if not part.is_dropped:
            del self.parts[part.id]
        if part.is_whole and self.is_needed(part):
            self.broken.add(part.id.snapshot)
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

    def is_for_disk(self, key: PartId) -> bool:
        order = self.for_disk
        return bool(order and key.host_rank in order.host_ranks and order.is_for(key.snapshot))

    def is_target(self, snapshot: SnapshotId) -> bool:
        is_current = attempt_of(snapshot) == self.attempt
        return snapshot.number == self.target and (is_current or snapshot == self.restored)

    def is_needed(self, part: P) -> bool:
        """Whether the job depends on it to outlive a host, or is about to."""
        return part.id.snapshot == self.settled or self.is_target(part.id.snapshot)

    def whole(self) -> list[P]:
        """The oldest first."""
        return [part for part in self.parts.values() if part.is_whole]

    def begun(self) -> list[P]:
        """The parts that the workers have begun in this attempt, the oldest first."""
        parts = self.parts.values()
        return [p for p in parts if p.origin is Origin.OWN and p.attempt == self.attempt]

    def taken(self) -> list[P]:
        """Those of them that are whole."""
        return [part for part in self.begun() if part.is_whole]

    def to_hand_over(self) -> list[P]:
        """Until an attempt has a snapshot of its own, we may have the only copy of another's."""
        whole = self.whole()
        needed = self.restored or (whole and whole[-1].id.snapshot)
        taken = self.taken()
        wanted = [part for part in taken[:-1] if part.is_retained] + taken[-1:]
        return wanted or [part for part in whole if part.id.snapshot == needed]

    # What gives way.

    @property
    def needs_all_slots(self) -> bool:
        """Whether a copy is under way, and has left this host's usual slots none to spare."""
        return sum(map(self.is_needed, self.own_by_worth())) >= FEWEST_OWN

    @property
    def is_tight(self) -> bool:
        """Whether a further part of our own is worth avoiding."""
        return self.gets_copies and any(part.size > SMALL_BYTES for part in self.parts.values())

    @property
    def free_slots(self) -> int:
        """How many more parts of its own this host would like to keep."""
        return max(0, self._most_own - len(self.own_by_worth()))

    def replaced_by_own(self, is_short: bool) -> list[P]:
        """The parts that give way to one of our own. `is_short` is of memory for another."""
        own, most = self.own_by_worth(), self._most_own
        self._slots_used.append(self._slots_wanted)
        if is_short:
            most = min(most, len(own))
        return own[: max(0, len(own) + 1 - most)]

    def replaced_by_copy(
        self, arriving: PartId, settled: SnapshotId | None, is_short: bool
    ) -> list[P]:
        """`settled` is the sender's, which may know of it sooner than we do."""
        is_late = attempt_of(arriving.snapshot) < self.attempt
        kept = {settled, self.restored if is_late else None}
        return retention.replaced_by_copy(self._unretained(), arriving, kept, is_short)

    def outlived(self) -> list[P]:
        """What is left of earlier attempts, once this one has enough of its own."""
        enough = (self.restored.number if self.restored else 0) + _CURRENT_PARTS_TO_FORGET_EARLIER
        if not any(part.id.snapshot.number > enough for part in self.taken()):
            return []
        return [p for p in self.by_worth() if p.attempt < self.attempt and not self.is_needed(p)]

    def own_by_worth(self) -> list[P]:
        own = retention.own_by_worth(self._unretained(), self.attempt, self.restored)
        return sorted(own, key=lambda p: (self.is_needed(p), p.id.snapshot == self.settled))

    def by_worth(self, with_retained: bool = False) -> list[P]:
        """All that could give way, the least needed first."""
        copies = [p for p in self._unretained() if p.origin is Origin.COPY and not p.readers]
        copies.sort(key=lambda part: part.id.snapshot == self.settled)
        retained = [p for p in self.parts.values() if self._stays(p) and not p.readers]
        retained.sort(key=lambda part: part.origin is not Origin.COPY)
        own = self.own_by_worth()
        extra, usual = own[:-FEWEST_OWN], own[-FEWEST_OWN:]
        # Once the copies have gone, the newest is worth most.
        usual.sort(key=lambda part: (part.attempt == self.attempt, part.is_written, part.id))
        return [*extra, *copies, *usual, *(retained if with_retained else ())]

    def _unretained(self) -> list[P]:
        return [part for part in self.parts.values() if not self._stays(part)]

    def _stays(self, part: P) -> bool:
        return part.is_retained or self.is_for_disk(part.id)

    @property
    def _slots_wanted(self) -> int:
        """With one for the next part."""
        own = self.own_by_worth()
        wanted = set(filter(self.is_needed, own))
        if not self.is_tight:
            newest, unfinished = retention.latest(own, self.attempt, self.restored)
            wanted.update(newest, unfinished[-1:])
        return len(wanted) + 1

    @property
    def _most_own(self) -> int:
        usual = FEWEST_OWN if self.is_tight else FEWEST_OWN + 1
        spare = 0 if any(map(self.is_for_disk, self.parts)) else self.spare_slots
        return max(usual, self._slots_wanted, *self._slots_used) + spare

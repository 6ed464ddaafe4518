"""When the first host asks for a snapshot to be written to disk, and for which.

Hosts keep a snapshot only for a few steps, which may be less time than an order takes to reach them
all. So where snapshots come quickly, it names one that is yet to be taken.
"""

from __future__ import annotations

from dataclasses import replace

from meshcoord_agent.core.snapshots.parts import PartRecord, attempt_of
from meshcoord_protocol.snapshots import DiskOrder, SnapshotId

# The time allowed for an order. It doubles with each round that fails, and so does the pause.
_FIRST_LEAD, _LONGEST_LEAD = 0.25, 16.0
# In a stop, the script may save for minutes. One that stays the newest this long is its last.
_LAST_SECONDS = 1.0


class DiskSchedule:
    def __init__(self, every: float, now: float) -> None:
        self.wanted: SnapshotId | None = None
        self._every, self._due_at = every, now + every
        self._asked_at, self._interval = now, 0.0
        self._pause = _FIRST_LEAD
        self._stopping: int | None = None

    @property
    def patience(self) -> float:
        """How long to wait for a snapshot that is yet to be taken."""
        if self.wanted:
            return 1.0 + 4 * max(self._lead, self._interval)
        return 8 * _LONGEST_LEAD  # The first host will give up before we do.

    def hurry(self, generation: int) -> None:
        self._stopping = generation

    def review(
        self, now: float, newest: PartRecord, interval: float, on_disk: SnapshotId | None
    ) -> None:
        """`newest` is the host's newest whole part, and `interval` the usual time between two."""
        snapshot, age = newest.id.snapshot, now - newest.written_at
        if on_disk and on_disk >= snapshot:
            return
        self._interval = interval
        is_last = snapshot.generation == self._stopping and age >= _LAST_SECONDS
        if is_last and self._pause == _FIRST_LEAD:
            self.wanted, self._asked_at = replace(snapshot, step=0), now
        elif now >= self._due_at and not (
            self.wanted and attempt_of(self.wanted) == newest.attempt
        ):
            ahead = int(self._lead / interval) if interval and age < self._lead else 0
            self.wanted = replace(snapshot, number=snapshot.number + ahead, step=0)
            self._asked_at = now

    def on_round_ended(self, now: float, order: DiskOrder, has_failed: bool) -> None:
        if not (self.wanted and order.is_for(self.wanted)):
            return
        self.wanted = None
        if has_failed:
            self._pause = min(2 * self._pause, self._every + _LONGEST_LEAD)
            self._due_at = now + self._pause
        else:
            self._pause, self._due_at = _FIRST_LEAD, self._asked_at + self._every

    def forget_wish(self) -> None:
        self.wanted = None

    @property
    def _lead(self) -> float:
        return min(self._pause, _LONGEST_LEAD)

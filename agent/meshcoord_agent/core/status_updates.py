"""When the host's status is sent. A change goes at once, unless it is only a worker's detail."""

from __future__ import annotations

from dataclasses import replace

from meshcoord_agent.core.reaction import NEVER, Reaction
from meshcoord_protocol.agent import HostStatus, Stage

# What the coordinator assumes of a host that has said nothing.
NO_STATUS = HostStatus(0, Stage.IDLE)
# A report from init() is held this long, in the hope that the other workers are close behind.
_REPORT_SECONDS = 0.1
# Other details matter only to someone who asks why the job is stuck.
_DETAIL_SECONDS = 5.0


class StatusUpdates:
    def __init__(self) -> None:
        self.deadline = NEVER
        self._known = NO_STATUS
        # The latest generation that has failed here, and when it did.
        self._failed: tuple[int | None, float] = (None, 0.0)

    def assume_known(self, status: HostStatus) -> None:
        """Note what the coordinator takes for granted, so that it isn't sent."""
        self._known, self.deadline = status, NEVER

    def proceed(self, reaction: Reaction, status: HostStatus) -> None:
        if status.failure and status.generation != self._failed[0]:
            self._failed = status.generation, reaction.now
        if status == self._known:
            self.deadline = NEVER
            return
        self.deadline = min(self.deadline, reaction.now + self._delay(status))
        if reaction.now >= self.deadline:
            # The coordinator may have been away when it happened.
            is_late = status.failure and self._known is NO_STATUS
            age = reaction.now - self._failed[1] if is_late else 0.0
            reaction.send(replace(status, failure_age=age))
            self.assume_known(status)

    def _delay(self, status: HostStatus) -> float:
        known = self._known
        if replace(status, workers=known.workers, exits=known.exits) != known:
            return 0
        if _reports(status) == _reports(known):
            return _DETAIL_SECONDS
        return _REPORT_SECONDS


def _reports(status: HostStatus) -> list[object]:
    return [worker.report for worker in status.workers if worker.report]

"""Who runs --on-event for a run: the coordinator for its own flag, and one agent for theirs."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import asdict

from meshcoord_common.reports.verdict_json import announcement
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import EventKind
from meshcoord_coordinator.jobs.outbox import Outbox
from meshcoord_protocol.agent import Announce, Deputy, Join
from meshcoord_protocol.operator import Event

# It gets each announcement.
OnEvent = Callable[[str], None]

_ENDINGS = (EventKind.SUCCEEDED, EventKind.FAILED, EventKind.STOPPED)
_ANNOUNCED = (
    EventKind.FAILURE,
    EventKind.STUCK,
    EventKind.STRAGGLER,
    EventKind.NON_FINITE,
    *_ENDINGS,
)
# A host that has spoken this lately is alive. One that has fallen silent looks well for a while.
_ALIVE_SECONDS = 1.0
_MOST_UNSENT = 16


class Announcer:
    def __init__(self, job: Job, on_event: OnEvent | None) -> None:
        self._job = job
        self._on_event = on_event
        # Of the agents that have the flag.
        self._outboxes: dict[str, Outbox] = {}
        self._heard_at: dict[str, float] = {}
        self._unsent: deque[str] = deque(maxlen=_MOST_UNSENT)
        self._is_wanted = False
        self._deputy = self._coordinators_host = ""

    def on_attach(self, host: str, outbox: Outbox, join: Join) -> None:
        if join.has_coordinator:
            self._coordinators_host = host
        if join.announces:
            self._outboxes[host], self._is_wanted = outbox, True
            outbox.put(Deputy(False))
            self.on_heard(host)
            self._send()
        if host == self._deputy or (self._deputy and join.has_coordinator):
            self._appoint(self._deputy)
        elif not self._deputy and join.announces and not join.has_coordinator:
            self._appoint(host)

    def on_heard(self, host: str) -> None:
        if host in self._outboxes:
            self._heard_at[host] = time.monotonic()

    def on_detach(self, host: str) -> None:
        self._outboxes.pop(host, None)
        self._heard_at.pop(host, None)
        if host == self._deputy:
            self.review_deputy()

    def review_deputy(self) -> None:
        """It should run workers, so as to know how they end, and be elsewhere than we are."""
        if self._deputy in self._outboxes and self._job.is_active(self._deputy):
            return
        others = (host for host in self._outboxes if host != self._coordinators_host)
        if (best := max(others, key=self._job.is_active, default="")) != self._deputy:
            if (outbox := self._outboxes.get(self._deputy)) is not None:
                outbox.put(Deputy(False))
            self._appoint(best)

    def texts_for(self, events: Iterable[Event]) -> list[str]:
        """Call this as the events happen, and `announce` once they are committed."""
        record = self._job.record
        of_end = record.outcome.verdict if record.outcome else None
        causes = dict.fromkeys(_ENDINGS, of_end) | {EventKind.FAILURE: record.verdict}
        return [
            announcement(record.job, asdict(event), causes.get(EventKind(event.kind)))
            for event in events
            if event.kind in _ANNOUNCED
        ]

    def announce(self, texts: Iterable[str]) -> None:
        for text in texts:
            if self._on_event:
                self._on_event(text)
            if self._is_wanted:
                self._unsent.append(text)
        self._send()

    def _appoint(self, host: str) -> None:
        self._deputy = host
        if (outbox := self._outboxes.get(host)) is not None:
            outbox.put(Deputy(True, self._coordinators_host))

    def _send(self) -> None:
        if not self._unsent:
            return
        heard = {
            host: at for host, at in self._heard_at.items() if not self._outboxes[host].is_closed
        }
        if not heard:
            return
        host, plan = max(heard, key=heard.__getitem__), self._job.plan
        if plan and heard.get(first := plan.slots[0].host, 0) > time.monotonic() - _ALIVE_SECONDS:
            host = first
        while self._unsent:
            self._outboxes[host].put(Announce(self._unsent.popleft()))

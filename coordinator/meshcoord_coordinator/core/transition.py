"""One step of a job: the job as it changes, and what must be stored and sent for that."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from meshcoord_coordinator.core.orders import orders_for
from meshcoord_coordinator.core.phases import NEXT_PHASES
from meshcoord_coordinator.core.state import Job
from meshcoord_protocol.agent import Order
from meshcoord_protocol.job import Host, Phase
from meshcoord_protocol.storage import Plan, Record
from meshcoord_protocol.text import TextEnum


class EventKind(TextEnum):
    """What an entry in a job's log is about. The values are stored, and shown to operators."""

    # A host.
    JOINED = "joined"
    LEFT = "left"
    LOST = "lost"
    REFUSED = "refused"
    DRAINED = "drained"
    REPLACED = "replaced"
    HEALTHY = "healthy"
    # The job.
    WAITING = "waiting"
    STARTING = "starting"
    RUNNING = "running"
    FAILURE = "failure"
    RESTART = "restart"
    RESTORED = "restored"
    SAVED = "saved"
    STOPPING = "stopping"
    RECOVERED = "recovered"
    WARNING = "warning"
    STUCK = "stuck"
    STRAGGLER = "straggler"
    NON_FINITE = "non_finite"
    # Its end.
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"


@dataclass(frozen=True)
class PendingEvent:
    """An entry for the job's log, before it is given a time and a number."""

    generation: int
    kind: EventKind
    message: str


@dataclass
class Change:
    """What to commit, and what to send once that is done."""

    record: Record | None = None
    plan: Plan | None = None
    hosts: dict[str, Host | None] = field(default_factory=dict)
    values: dict[str, bytes] = field(default_factory=dict)
    events: list[PendingEvent] = field(default_factory=list)
    orders: list[tuple[str, Order]] = field(default_factory=list)
    # More like it are coming, and nothing waits for this one alone.
    can_wait: bool = False
    # The job has moved on to what its agents know, and its history has a gap.
    has_caught_up: bool = False

    @property
    def is_empty(self) -> bool:
        """Most are, since most inputs are one host's part in something that all must do."""
        stored = self.record or self.plan or self.hosts or self.values or self.events
        return not (stored or self.orders)


class Transition:
    """The handle through which one input changes a job, so that `change` misses nothing."""

    def __init__(self, job: Job, now: float) -> None:
        self.job = job
        self.now = now
        self.change = Change()
        # The last host has left of its own accord.
        self.is_deserted = False
        self._to_resend: dict[str, None] = {}

    def enter(self, phase: Phase) -> None:
        """Move the job to a phase, unless it is there already."""
        record = self.job.record
        if phase is not record.phase:
            assert phase in NEXT_PHASES[record.phase], f"from {record.phase} to {phase}"
            self.job.record = self.change.record = replace(record, phase=phase)

    def update(self, **fields: Any) -> None:
        """Change fields of the record, other than its phase."""
        record = self.job.record
        self.job.record = self.change.record = replace(record, phase=record.phase, **fields)

    def store(self, host: Host) -> None:
        if self.job.hosts.get(host.id) != host:
            self.job.hosts[host.id] = self.change.hosts[host.id] = host

    def log(self, kind: EventKind, message: str) -> None:
        self.change.events.append(PendingEvent(self.job.record.generation, kind, message))

    def send(self, hosts: Iterable[str], order: Order) -> None:
        self.change.orders += [(host, order) for host in hosts]

    def resend_orders(self, hosts: Iterable[str]) -> None:
        """Have these hosts told what they should be doing, as of the end of this transition."""
        self._to_resend.update(dict.fromkeys(hosts))

    def resend_to_active(self) -> None:
        self.resend_orders(filter(self.job.is_active, self.job.hosts))

    def record_timing(self, stage: str) -> None:
        """Note how long a part of the restart after a failure took."""
        job, verdict = self.job, self.job.record.verdict
        if verdict and job.timed_since is not None:
            timings = replace(verdict.timings, **{stage: self.now - job.timed_since})
            self.update(verdict=replace(verdict, timings=timings))
            job.timed_since = self.now

    def close(self) -> Change:
        if self._to_resend:
            hosts = [host for host in self._to_resend if host in self.job.hosts]
            self.change.orders += orders_for(self.job, hosts)
        return self.change

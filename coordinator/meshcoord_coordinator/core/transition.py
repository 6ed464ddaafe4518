"""One turn of the machine: the job as it changes, and what must be stored and sent for that."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from meshcoord_coordinator.core.orders import orders_for
from meshcoord_coordinator.core.state import Change, Job, PendingEvent
from meshcoord_protocol.agent import Order
from meshcoord_protocol.job import Host


class Transition:
    def __init__(self, job: Job, now: float) -> None:
        self.job = job
        self.now = now
        self.change = Change()
        self.is_deserted = False
        self._to_resend: dict[str, None] = {}

    def update(self, **fields: Any) -> None:
        self.job.record = self.change.record = replace(self.job.record, **fields)

    def store(self, host: Host) -> None:
        if self.job.hosts.get(host.id) != host:
            self.job.hosts[host.id] = self.change.hosts[host.id] = host

    def note(self, kind: str, message: str) -> None:
        self.change.notes.append(PendingEvent(self.job.record.generation, kind, message))

    def send(self, hosts: Iterable[str], order: Order) -> None:
        self.change.orders += [(host, order) for host in hosts]

    def resend_orders(self, hosts: Iterable[str]) -> None:
        """They will be sent what they should be doing when the turn is over."""
        self._to_resend.update(dict.fromkeys(hosts))

    def resend_to_active(self) -> None:
        self.resend_orders(filter(self.job.is_active, self.job.hosts))

    def record_timing(self, stage: str) -> None:
        """Note how long a part of the restart after a failure took."""
        job, verdict = self.job, self.job.record.verdict
        if verdict and job.lap_began is not None:
            timings = replace(verdict.timings, **{stage: self.now - job.lap_began})
            self.update(verdict=replace(verdict, timings=timings))
            job.lap_began = self.now

    def close(self) -> Change:
        hosts = [host for host in self._to_resend if host in self.job.hosts]
        self.change.orders += orders_for(self.job, hosts)
        return self.change

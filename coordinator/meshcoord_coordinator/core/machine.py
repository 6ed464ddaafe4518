"""Every transition of a job.

    waiting -> starting -> running -> succeeded
       ^          ^           |
       +----------+------ (halting) -> failed, stopped

A generation that doesn't succeed is halted: every host ends its processes and says so. Only then
are the cause and the next step settled, so generations never overlap on hosts that are in contact.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from meshcoord_coordinator.core.admission import detected_hosts, odd_hosts, shortfall
from meshcoord_coordinator.core.barrier import Barrier
from meshcoord_coordinator.core.crossings import reaches
from meshcoord_coordinator.core.drift import drift
from meshcoord_coordinator.core.layout import changed_layout
from meshcoord_coordinator.core.orders import answer_for, orders_for, outside_address
from meshcoord_coordinator.core.placement import place
from meshcoord_coordinator.core.reasons import drift_from_plan, waiting_reason
from meshcoord_coordinator.core.roll import Roll
from meshcoord_coordinator.core.state import (
    Attached,
    Change,
    Detached,
    Heard,
    Input,
    Job,
    Note,
    Recovered,
    RestartRequested,
    StopRequested,
    Tick,
)
from meshcoord_protocol.agent import BarrierStatus, HostStatus, Recall, Refusal, Stage, Urgency
from meshcoord_protocol.blame import likelier_cause
from meshcoord_protocol.errors import EXIT_FAILED, EXIT_STOPPED, EXIT_SUCCEEDED, UsageError
from meshcoord_protocol.job import Failure, FailureKind, Host, Layout, Outcome, Phase
from meshcoord_protocol.storage import Plan
from meshcoord_protocol.wording import count


def advance(job: Job, happened: Input, now: float) -> Change:
    """Apply one input to the job. `now` is the coordinator's monotonic time.

    A request that can't be met raises UsageError, and changes nothing.
    """
    if job.record.outcome and not isinstance(happened, RestartRequested):
        late = [happened.host.id] if isinstance(happened, Attached) else []
        return Change(orders=[(host, job.record.outcome) for host in late])

    step = _Step(job, now)
    match happened:
        case Attached(host):
            step.attach(host)
        case Detached(host) if host in job.hosts:
            job.absent.setdefault(host, now + job.host_timeout)
        case Heard(host, HostStatus() as status) if host in job.hosts:
            step.hear_status(host, status)
        case Heard(host, BarrierStatus() as status):
            step.hear_barrier(host, status)
        case Heard(host, Recall(names)):
            step.change.orders += [(host, answer_for(job, name)) for name in names]
        case StopRequested(at_once):
            step.stop(at_once)
        case RestartRequested(layout):
            step.restart(layout, "an operator")
        case Recovered():
            step.recover()
        case Tick():
            step.tick()
    return step.finish()


class _Step:
    def __init__(self, job: Job, now: float) -> None:
        self.job = job
        self.now = now
        self.change = Change()
        self.to_tell: dict[str, None] = {}

    # Inputs.

    def attach(self, host: Host) -> None:
        job = self.job
        if host.id in job.hosts and job.hosts[host.id].agent_id != host.agent_id:
            self.remove(host.id, "lost", "a new agent took its id")
        if host.devices_are_detected and job.plan is None:
            for other in list(takewhile(lambda h: h.devices < host.devices, detected_hosts(job))):
                self.refuse(other.id, shortfall(other, host))
        if host.id not in job.hosts:
            self.note("joined", f"{host.id} at {host.address}, {count(host.devices, 'device')}")
            for line in drift_from_plan(job, host):
                self.note("warning", line)
            self.announce_soon()
        if host.node_rank is not None:
            job.node_ranks[host.node_rank] = host.id
        known = job.hosts.get(host.id)
        self.store(replace(host, finished=known.finished if known else None))
        job.absent.pop(host.id, None)
        self.tell([host.id])

    def hear_status(self, host: str, status: HostStatus) -> None:
        job, record = self.job, self.job.record
        current = job.is_active(host) and status.generation == record.generation
        if current:
            job.roll.hear(host, status)
            if status.stage is Stage.FINISHED:
                self.store(replace(job.hosts[host], finished=status.generation))
        if status.leaving:
            if current and status.stage is Stage.RUNNING:
                self.fail(self.host_failure(host, "its agent was signalled"), Urgency.GRACEFUL)
            else:
                self.remove(host, "left", "its agent was signalled")
        elif current and status.restart and not record.halt:
            try:
                self.restart(status.restart, f"a worker on {host}")
            except UsageError as refusal:
                why = str(refusal).splitlines()[0]
                failure = Failure(record.generation, FailureKind.INIT, host, None, why, EXIT_FAILED)
                self.fail(failure, Urgency.PROMPT)
        elif current and status.failure:
            failure = replace(status.failure, host=host, generation=record.generation)
            self.fail(failure, Urgency.PATIENT if failure.lost_peer else Urgency.PROMPT)
        elif current and status.rendezvous and not record.rendezvous and not record.halt:
            self.update(rendezvous=status.rendezvous)
            self.tell_active()

    def hear_barrier(self, host: str, status: BarrierStatus) -> None:
        job = self.job
        if not job.is_active(host) or status.generation != job.record.generation:
            return
        if job.barrier.hear(host, status):
            for name, value in job.barrier.to_store.items():
                if name not in job.values:
                    job.values[name] = self.change.values[name] = value
            self.change.orders += [(h, job.barrier.latest) for h in job.hosts if job.is_active(h)]
        elif status.ended < job.barrier.latest.ended:
            self.change.orders.append((host, job.barrier.latest))

    def stop(self, at_once: bool) -> None:
        if not self.job.record.stopping:
            self.update(stopping=True)
            self.note("stopping", "an operator asked")
        if self.job.record.phase is not Phase.WAITING:
            self.halt(Urgency.NOW if at_once else Urgency.GRACEFUL)

    def restart(self, asked: Layout, who: str) -> None:
        self.update(layout=changed_layout(self.job, asked))
        self.note("restart", f"{who} asked for {asked}" if str(asked) else f"{who} asked")
        # A generation that is ending anyway takes the new layout with it.
        if self.job.record.phase is not Phase.WAITING and not self.job.record.halt:
            self.update(planned=True, phase=Phase.RESTARTING)
            self.halt(Urgency.GRACEFUL)

    def recover(self) -> None:
        job = self.job
        self.note("recovered", "a new coordinator took over the job")
        # Our own downtime counts against no one.
        job.absent.update(dict.fromkeys(job.hosts, self.now + job.host_timeout))
        if job.plan and job.record.phase is not Phase.WAITING:
            self.call_roll(job.plan)

    def tick(self) -> None:
        job = self.job
        while job.absent and next(iter(job.absent.values())) <= self.now:
            self.remove(next(iter(job.absent)), "lost", f"no contact for {job.host_timeout:g} s")
        if job.announce_at is not None and job.announce_at <= self.now:
            job.announce_at = None
            self.tell(job.hosts)

    # What follows from them.

    def finish(self) -> Change:
        job = self.job
        if job.record.halt and not job.roll.unhalted:
            self.conclude()
        if job.record.phase is Phase.WAITING:
            self.start_or_wait()
        elif not job.record.halt and not job.record.outcome:
            if job.record.phase is Phase.STARTING and not job.roll.unstarted:
                self.update(phase=Phase.RUNNING)
                self.note("running", "every host has started its workers")
            if not job.roll.unfinished:
                self.end(Phase.SUCCEEDED, EXIT_SUCCEEDED, "every worker exited with 0")
        self.change.orders += orders_for(job, [host for host in self.to_tell if host in job.hosts])
        return self.change

    def start_or_wait(self) -> None:
        job, spec = self.job, self.job.record.spec
        if job.record.stopping:
            return self.end_as_stopped()
        if not job.hosts:
            return self.end_as_deserted()
        if job.plan is None and len(job.hosts) >= spec.nnodes:
            for host, why in odd_hosts(job):
                self.refuse(host, why)
        try:
            plan = self.plan()
        except UsageError as misfit:
            return self.end(Phase.FAILED, misfit.exit_code, str(misfit))
        if plan:
            self.start(plan)
        elif job.give_up_at is None:
            job.give_up_at = self.now + spec.join_timeout
            self.note("waiting", waiting_reason(job))
            self.tell(job.hosts)
        elif job.give_up_at <= self.now:
            self.end(
                Phase.FAILED,
                EXIT_FAILED,
                f"gave up after {spec.join_timeout:g} s of {waiting_reason(job)}.\n"
                "Start the missing agents sooner, or raise --join-timeout.",
            )
        return None

    def plan(self) -> Plan | None:
        job = self.job
        if len(job.hosts) < job.record.spec.nnodes:
            return None
        # A host keeps its slot while it has time to come back, but isn't given one while away.
        planned = job.plan.host_ranks if job.plan else {}
        eligible = (h for h in job.hosts.values() if h.id not in job.absent or h.id in planned)
        return place(job.record.wanted, eligible, job.plan)

    def start(self, plan: Plan) -> None:
        job = self.job
        if plan != job.plan:
            job.plan = self.change.plan = plan
        job.give_up_at = job.announce_at = None
        self.update(phase=Phase.STARTING)
        known = job.warnings
        self.call_roll(plan)
        for warning in job.warnings:
            if warning not in known:
                self.note("warning", warning)
        hosts = count(len(plan.slots), "host")
        self.note("starting", f"mesh {plan.mesh}, {plan.mode}, on {hosts}, plan {plan.digest[:12]}")
        self.tell(job.hosts)

    def call_roll(self, plan: Plan) -> None:
        job = self.job
        job.roll = Roll(filter(job.is_active, plan.host_ranks))
        for host in job.hosts.values():
            if host.finished == job.record.generation:
                job.roll.hear(host.id, HostStatus(host.finished, Stage.FINISHED))
        job.barrier = Barrier(job.record.generation, plan.world_size)
        planned = [job.hosts[host] for host in plan.host_ranks if host in job.hosts]
        job.warnings = (
            *(r.warning for r in reaches(plan, job.hosts) if r.warning),
            *drift(planned),
        )
        job.is_strict = any(host.strict for host in planned)
        job.outside_address = outside_address(planned)
        job.not_per_device = max((host.not_per_device for host in job.hosts.values()), default="")

    def refuse(self, host: str, why: str) -> None:
        self.change.orders.append((host, Refusal(why)))
        self.remove(host, "refused", " ".join(why.split()))

    def remove(self, host: str, kind: str, why: str) -> None:
        job = self.job
        self.note(kind, f"{host}: {why}")
        if job.is_active(host):
            if host in job.roll.unfinished:
                self.fail(self.host_failure(host, why), Urgency.PROMPT)
            self.update(retired=(*job.record.retired, host))
            job.roll.excuse(host)
        del job.hosts[host]
        job.absent.pop(host, None)
        self.change.hosts[host] = None
        self.announce_soon()

    def fail(self, failure: Failure, urgency: Urgency) -> None:
        record = self.job.record
        if record.stopping or record.planned:
            return
        cause = likelier_cause(record.cause, failure)
        if cause != record.cause:
            self.update(cause=cause)
            if self.may_restart(cause):
                self.update(phase=Phase.RESTARTING)
        # Workers that were given time to save their state keep it.
        if record.halt is not Urgency.GRACEFUL:
            self.halt(urgency)

    def halt(self, urgency: Urgency) -> None:
        if self.job.record.halt is None or urgency > self.job.record.halt:
            self.update(halt=urgency)
            self.tell_active()

    def conclude(self) -> None:
        """Every host has halted or gone, so no likelier cause can turn up."""
        record, cause = self.job.record, self.job.record.cause
        if record.stopping:
            return self.end_as_stopped()
        if record.planned or cause is None:
            return self.next_generation(spent=False)
        self.note("failure", str(cause))
        if cause.kind is FailureKind.HOST_LOST and not self.job.hosts:
            return self.end_as_deserted()
        if not self.may_restart(cause):
            allowed = record.spec.max_restarts
            spent = f"\nThat was after {count(allowed, 'restart')}, all that --max-restarts allows."
            return self.end(
                Phase.FAILED, cause.exit_code, f"{cause}{spent if allowed else ''}", cause
            )
        return self.next_generation(spent=cause.kind is not FailureKind.HOST_LOST)

    def next_generation(self, spent: bool) -> None:
        record = self.job.record
        self.update(
            phase=Phase.WAITING,
            generation=record.generation + 1,
            restarts=record.restarts + spent,
            rendezvous=None,
            halt=None,
            planned=False,
            retired=(),
        )

    def may_restart(self, cause: Failure) -> bool:
        record = self.job.record
        return cause.kind is FailureKind.HOST_LOST or record.restarts < record.spec.max_restarts

    def end_as_stopped(self) -> None:
        self.end(Phase.STOPPED, EXIT_STOPPED, "an operator stopped it")

    def end_as_deserted(self) -> None:
        self.end(Phase.FAILED, EXIT_FAILED, "every host has gone")

    def end(self, phase: Phase, exit_code: int, message: str, cause: Failure | None = None) -> None:
        job = self.job
        self.update(phase=phase, halt=None, outcome=Outcome(phase, exit_code, message, cause))
        self.note(phase.value, message)
        job.absent.clear()
        job.give_up_at = job.announce_at = None
        self.tell(job.hosts)

    # Bookkeeping.

    def host_failure(self, host: str, why: str) -> Failure:
        generation = self.job.record.generation
        return Failure(generation, FailureKind.HOST_LOST, host, None, why, EXIT_FAILED)

    def announce_soon(self) -> None:
        job = self.job
        if job.record.phase is Phase.WAITING and job.announce_at is None:
            # The pause grows with the audience, which keeps the cost of a join constant.
            job.announce_at = self.now + 0.1 + len(job.hosts) / 200

    def update(self, **fields: Any) -> None:
        self.job.record = self.change.record = replace(self.job.record, **fields)

    def store(self, host: Host) -> None:
        if self.job.hosts.get(host.id) != host:
            self.job.hosts[host.id] = self.change.hosts[host.id] = host

    def note(self, kind: str, message: str) -> None:
        self.change.notes.append(Note(self.job.record.generation, kind, message))

    def tell(self, hosts: Iterable[str]) -> None:
        self.to_tell.update(dict.fromkeys(hosts))

    def tell_active(self) -> None:
        self.tell(filter(self.job.is_active, self.job.hosts))

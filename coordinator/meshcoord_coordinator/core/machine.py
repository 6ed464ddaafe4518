"""Every input to a job, and what follows from it.

    waiting -> starting -> running -> succeeded
       ^          ^           |
       +----------+------ (halting) -> failed, stopped

A generation that doesn't succeed is halted: every host ends its processes and says so. Only then
are the verdict and the next step settled, so generations never overlap on hosts that are in
contact. The transitions themselves are in `membership`, `starting`, `hangs` and `halting`.
"""

from __future__ import annotations

from dataclasses import replace

from meshcoord_coordinator.core import membership, starting
from meshcoord_coordinator.core.failures import halting, hangs
from meshcoord_coordinator.core.inputs import (
    Attached,
    Detached,
    DrainRequested,
    Heard,
    Input,
    Recovered,
    Request,
    RestartRequested,
    StacksRequested,
    StopRequested,
    Tick,
)
from meshcoord_coordinator.core.orders import answer_for
from meshcoord_coordinator.core.restart_requests import changed_layout, check_alive
from meshcoord_coordinator.core.state import Change, Job
from meshcoord_coordinator.core.transition import Turn
from meshcoord_coordinator.core.validation import tidied, vet
from meshcoord_protocol.agent import BarrierStatus, HostStatus, News, Recall, Stacks, Stage, Urgency
from meshcoord_protocol.errors import EXIT_FAILED, UsageError
from meshcoord_protocol.failure import Failure, FailureKind
from meshcoord_protocol.job import Layout, Phase, Progress


def advance(job: Job, happened: Input, now: float) -> Change:
    """Apply one input to the job. `now` is the coordinator's monotonic time.

    A request that can't be met raises UsageError, and changes nothing.
    """
    if isinstance(happened, Request):
        check_alive(job)
    if job.record.outcome:
        late = [happened.host.id] if isinstance(happened, Attached) else []
        return Change(orders=[(host, job.record.outcome) for host in late])

    turn = Turn(job, now)
    match happened:
        case Attached(host):
            membership.attach(turn, host)
        case Detached(host, silent_for) if host in job.hosts:
            membership.detach(turn, host, silent_for)
        case Heard(host, news) if host in job.hosts:
            _hear(turn, host, news)
        case StopRequested(at_once, why):
            halting.stop(turn, at_once, why)
        case RestartRequested(layout):
            _restart(turn, layout, "an operator")
        case DrainRequested(host):
            membership.drain(turn, host)
        case StacksRequested():
            hangs.inquire(turn)
        case Recovered():
            _recover(turn)
        case Tick():
            membership.tick(turn)
    _follow_through(turn)
    return turn.close()


def _follow_through(turn: Turn) -> None:
    job = turn.job
    gathered = job.gather_until is not None and job.gather_until <= turn.now
    if gathered:
        job.gather_until = None
    hangs.watch(turn)
    if job.record.cause and job.record.halt is not Urgency.GRACEFUL:
        membership.give_up_on_the_dead(turn)
    if job.record.halt and halting.proceed(turn):
        membership.dismiss_the_drained(turn)
    if job.record.phase is Phase.WAITING:
        starting.start_or_wait(turn)
    elif not job.record.halt and not job.record.outcome:
        starting.proceed(turn, gathered)


def _hear(turn: Turn, host: str, news: News) -> None:
    job = turn.job
    if isinstance(news, Recall):
        turn.change.orders += [(host, answer_for(job, name)) for name in news.names]
        return
    current = job.is_active(host) and news.generation == job.record.generation
    if current and job.plan:
        vet(news, host, job.plan)
    match news:
        case HostStatus():
            if news.unhealthy:
                membership.note_health(turn, host, news.unhealthy)
            if current:
                _hear_status(turn, host, news)
            if news.leaving and not (current and news.stage is Stage.RUNNING):
                membership.leave(turn, host)
        case BarrierStatus() if current:
            _hear_barrier(turn, host, news)
        case Stacks() if current and job.inquiry and job.inquiry.number == news.number:
            job.inquiry.hear(host, news.stacks)
        case Progress() if current and job.plan and job.plan.slots[0].host == host:
            job.roll.progress, job.roll.progress_at = news, turn.now - news.age
            if not job.record.makes_steps:
                turn.update(makes_steps=True)


def _hear_status(turn: Turn, host: str, status: HostStatus) -> None:
    job, record = turn.job, turn.job.record
    earlier = job.roll.statuses.get(host)
    if status.same_workers and earlier:
        status = replace(status, workers=earlier.workers)
    job.roll.hear(host, status)
    if host not in job.roll.unfinished:
        turn.store(replace(job.hosts[host], finished=status.generation))
    elif status.leaving:
        halting.preempt(turn, host)

    if status.failure and status.failure != (earlier and earlier.failure):
        failure = tidied(status.failure, host, record.generation)
        halting.fail(turn, failure, Urgency.PATIENT if failure.lost_peer else Urgency.PROMPT)
    if job.record.halt:
        return
    if status.restart:
        try:
            _restart(turn, status.restart, f"a worker on {host}")
        except UsageError as refusal:
            why = str(refusal).splitlines()[0]
            failure = Failure(record.generation, FailureKind.INIT, host, None, why, EXIT_FAILED)
            halting.fail(turn, failure, Urgency.PROMPT)
    elif status.signalled is not None:
        halting.restart(turn, f"rank {status.signalled} on {host} got SIGTERM")
    elif status.rendezvous and not record.rendezvous and job.plan and not job.plan.host_ranks[host]:
        turn.update(rendezvous=status.rendezvous)
        turn.tell_active()


def _hear_barrier(turn: Turn, host: str, status: BarrierStatus) -> None:
    job = turn.job
    if job.barrier.hear(host, status):
        for name, value in job.barrier.to_store.items():
            if name not in job.values and not answer_for(job, name).refusal:
                job.values[name] = turn.change.values[name] = value
        turn.send(filter(job.is_active, job.hosts), job.barrier.latest)
    elif status.ended < job.barrier.latest.ended:
        turn.send([host], job.barrier.latest)


def _restart(turn: Turn, asked: Layout, who: str) -> None:
    turn.update(layout=changed_layout(turn.job, asked))
    halting.restart(turn, f"{who} asked for {asked}" if str(asked) else f"{who} asked")


def _recover(turn: Turn) -> None:
    job = turn.job
    turn.note("recovered", "a new coordinator took over the job")
    # Our own downtime counts against no one.
    job.absent.update(dict.fromkeys(job.hosts, turn.now + job.host_timeout))
    if job.plan and job.record.phase is not Phase.WAITING:
        starting.call_roll(job, job.plan)

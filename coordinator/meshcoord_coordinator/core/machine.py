"""Every input to a job, and what follows from it.

A generation that doesn't succeed is halted: every host ends its processes and says so. Only then
are the verdict and the next step settled, so generations never overlap on hosts that are in
contact. `phases` has the table of phases. The steps themselves are in `membership`, `absence`,
`starting`, `hangs` and `halting`.
"""

from __future__ import annotations

from dataclasses import replace

from meshcoord_coordinator.core import catch_up, decided_values, halting, starting
from meshcoord_coordinator.core.checks import checking
from meshcoord_coordinator.core.derived import derive
from meshcoord_coordinator.core.failures import non_finite, restart_budget
from meshcoord_coordinator.core.hosts import absence, launch_clues, membership, selection
from meshcoord_coordinator.core.inputs import (
    Attached,
    Claimed,
    Clue,
    Detached,
    DrainRequested,
    Input,
    OperatorRequest,
    Received,
    Recovered,
    RestartRequested,
    StacksRequested,
    StopRequested,
    Tick,
)
from meshcoord_coordinator.core.restart_requests import changed_layout, check_alive
from meshcoord_coordinator.core.snapshots import copying, disk, passing_over, restoring
from meshcoord_coordinator.core.stalls import hangs
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import Change, EventKind, Transition
from meshcoord_coordinator.core.validation import sanitize_failure, validate
from meshcoord_coordinator.core.wait_reasons import reason
from meshcoord_protocol.agent import (
    AgentUpdate,
    BarrierStatus,
    CheckResult,
    HostStatus,
    Notice,
    Recall,
    Stacks,
    Stage,
    StopJob,
    Urgency,
)
from meshcoord_protocol.errors import EXIT_FAILED, Unavailable, UsageError
from meshcoord_protocol.failure import Failure, FailureKind
from meshcoord_protocol.job import Decided, Host, Layout, Outcome, Phase, Progress
from meshcoord_protocol.snapshots import Holdings
from meshcoord_protocol.stalls import Workloads
from meshcoord_protocol.storage import Ending
from meshcoord_protocol.text import one_line


def advance(job: Job, happened: Input, now: float) -> Change:
    """Apply one input to the job. `now` is the coordinator's monotonic time.

    A request that can't be met raises an Error, and changes nothing.
    """
    if isinstance(happened, OperatorRequest):
        check_alive(job)
    if job.record.outcome:
        late = [happened.host.id] if isinstance(happened, Attached) else []
        return Change(orders=[(host, job.record.outcome) for host in late])

    transition = Transition(job, now)
    if job.catch_up or isinstance(happened, Claimed):
        _while_catching_up(transition, happened)
        return transition.close()
    _tell_disk(transition, happened)
    if outcome := job.disk.outcome:
        _while_writing(transition, happened, outcome)
        return transition.close()

    halt = job.record.halt
    match happened:
        case Received(host, update, holdings):
            if isinstance(update, Decided):  # Even from a host that has just left.
                decided_values.take_back(transition, host, update)
            elif host in job.hosts:
                _on_update(transition, host, update, holdings)
        case Attached(host, hints):
            _attach(transition, host)
            launch_clues.on_join(transition, host, hints)
        case Clue():
            launch_clues.on_clue(transition, happened)
        case Detached(host) if host in job.hosts:
            absence.detach(transition, happened)
        case StopRequested(at_once, why):
            halting.stop(transition, at_once, why)
        case RestartRequested(layout, discard_snapshots, at_once):
            _restart(transition, layout, "an operator")
            if at_once and job.record.halt:
                halting.hurry(transition)
            if discard_snapshots:
                passing_over.discard(transition)
            restart_budget.end_backoff(transition)
            job.kept_out = {}
        case DrainRequested(host):
            membership.drain(transition, host)
        case StacksRequested():
            hangs.request_stacks(transition)
        case Recovered():
            _recover(transition, happened)
        case Tick():
            job.contact.pass_time(now)
            membership.tick(transition)
            launch_clues.tick(transition)
            _name_stragglers(transition)
    # A host's routine updates change nothing about whom to wait for, and must stay cheap.
    _follow_through(
        transition, reviews=not isinstance(happened, Received) or halt != job.record.halt
    )
    copying.proceed(transition)
    disk.proceed(transition)
    return transition.close()


def _tell_disk(transition: Transition, happened: Input) -> None:
    """It also hears from hosts that have left the job."""
    match happened:
        case Received(host, Holdings() as holdings) | Received(host, _, Holdings() as holdings):
            disk.on_holdings(transition, host, holdings)
        case Detached(host) | Attached(Host(id=host)):
            disk.on_stream_ended(transition, host)


def _while_writing(transition: Transition, happened: Input, outcome: Outcome) -> None:
    """The job's end is settled, and waits only for its last snapshot."""
    job = transition.job
    match happened:
        case Received(host, Holdings() as holdings) if host in job.hosts:
            job.snapshots.holdings[host] = holdings
        case Detached(host):
            job.snapshots.forget(host)
        case StopRequested(now=True):
            halting.end_now(transition, outcome)
            return
        case RestartRequested() | DrainRequested() | StacksRequested():
            raise UsageError(f"job {job.record.job} is {reason(job)}.")
    is_writing = disk.write_last(transition) if job.disk.is_owed else job.disk.round
    if not is_writing:
        halting.end_now(transition, outcome)


def _while_catching_up(transition: Transition, happened: Input) -> None:
    """Decide nothing from a record that is out of date."""
    job = transition.job
    match happened:
        case Claimed(host, known):
            catch_up.on_claim(transition, host, known)
        case Detached(host) if host in job.hosts:
            absence.detach(transition, happened)
        case Received(host, Decided() as decided):
            decided_values.take_back(transition, host, decided)
        case Received() | Detached() | Clue() | Tick():
            pass
        case _:
            raise Unavailable(f"job {job.record.job} is {reason(job)}.")
    catch_up.proceed(transition)
    if not job.catch_up:
        _follow_through(transition)


def _attach(transition: Transition, host: Host) -> None:
    job = transition.job
    if job.is_member(host) and host.id in job.contact.absent:
        hangs.on_return(transition, host.id)
        absence.on_return(transition, host.id)
    membership.attach(transition, host)
    hangs.resend_request(transition, host.id)
    checking.on_attach(transition, host.id)
    copying.on_new_stream(transition, host.id)


def _follow_through(transition: Transition, reviews: bool = True) -> None:
    job = transition.job
    if reviews:
        absence.review(transition)
    last_call_ends = job.gathering.last_call_ends
    last_call_has_ended = last_call_ends is not None and last_call_ends <= transition.now
    if last_call_has_ended:
        job.gathering.last_call_ends = None
    hangs.watch(transition)
    non_finite.name_when_due(transition)
    if job.record.cause and job.record.halt is not Urgency.GRACEFUL:
        absence.lose_hung_up(transition)
    if job.record.halt and halting.proceed(transition):
        membership.dismiss_drained_hosts(transition)
    if job.disk.outcome:
        return
    checking.proceed(transition)
    if job.record.phase is Phase.WAITING:
        starting.start_or_wait(transition)
    elif not job.record.halt and not job.record.outcome:
        starting.proceed(transition, last_call_has_ended)
        checking.proceed(transition)
        if job.record.halt:  # It has decided to grow, which an overdue host must not hold up.
            _follow_through(transition)


def _on_update(
    transition: Transition, host: str, update: AgentUpdate, holdings: Holdings | None
) -> None:
    job = transition.job
    if isinstance(update, (Recall, StopJob, CheckResult)):
        _on_update_without_generation(transition, host, update)
        return
    assert not isinstance(update, Decided)
    current = _is_current(job, host, update.generation)
    if current and job.plan:
        validate(update, host, job.plan)
    match update:
        case HostStatus():
            if holdings:
                _on_holdings(transition, host, holdings)
            if update.health:
                membership.update_health(transition, host, update.health)
            if current:
                _on_status(transition, host, update)
            unkillable = update.unkillable and one_line(update.unkillable)
            if unkillable != job.hosts[host].unkillable:
                membership.update_unkillable(transition, host, unkillable)
            if update.leaving and not (current and update.stage is Stage.RUNNING):
                membership.leave(transition, host)
        case BarrierStatus() if current:
            _on_barrier(transition, host, update)
        case Stacks() if current and (request := job.hang_check.stack_request):
            if request.order.number == update.number:
                request.add_answer(host, update)
        case Holdings():
            _on_holdings(transition, host, update)
        case Workloads() if current:
            job.stragglers.update(transition.now, host, update.workloads, len(job.hosts))
        case Progress() if current and job.is_first(host):
            job.host_progress.progress = update
            if not update.is_inferred:  # Those begin at 0 in every generation.
                job.host_progress.on_step(update.step)
            job.host_progress.progress_at = transition.now - update.age
            if not job.record.makes_steps:
                transition.update(makes_steps=True)


def _on_update_without_generation(
    transition: Transition, host: str, update: Recall | StopJob | CheckResult
) -> None:
    job = transition.job
    match update:
        case Recall(names):
            transition.change.orders += [(host, decided_values.answer_for(job, n)) for n in names]
        case StopJob(why):
            launchers = {each.launcher for each in job.hosts.values()}
            if len(launchers) == 1 and all(launchers):
                halting.stop(transition, False, one_line(why))
        case CheckResult():
            checking.on_result(transition, host, update)


def _is_current(job: Job, host: str, generation: int) -> bool:
    return generation == job.record.generation and job.is_active(host)


def _on_holdings(transition: Transition, host: str, holdings: Holdings) -> None:
    copying.on_holdings(transition, host, holdings)
    if _is_current(transition.job, host, holdings.generation):
        restoring.on_holdings(transition, host, holdings)
        restoring.check_all_take_part(transition, holdings)


def _on_status(transition: Transition, host: str, status: HostStatus) -> None:
    job, record = transition.job, transition.job.record
    earlier = job.host_progress.statuses.get(host)
    job.host_progress.update(host, status)
    if status.non_finite:
        non_finite.on_report(transition)
    is_same = earlier and (status.quiet, status.exits) == (earlier.quiet, earlier.exits)
    if job.host_progress.quiet and not is_same:
        hangs.on_change(transition)
    if host not in job.host_progress.unfinished:
        transition.store(replace(job.hosts[host], finished=status.generation))
    elif status.leaving:
        halting.preempt(transition, host)
        copying.review_soon(transition)

    earlier_failure = earlier.failure if earlier else None
    if status.failure and status.failure != earlier_failure:
        failure = sanitize_failure(status.failure, host, record.generation)
        if failure.timed_out and record.halt in (None, Urgency.PATIENT):
            hangs.on_timeout(transition)
        # After a mismatch, the others' own errors will show where they were.
        urgency = Urgency.PATIENT if failure.lost_peer or failure.is_mismatch else Urgency.PROMPT
        halting.fail(transition, failure, urgency, unnoticed_for=status.failure_age)
    if job.record.halt:
        return
    if status.restart:
        try:
            _restart(transition, status.restart, f"a worker on {host}")
        except UsageError as refusal:
            why = str(refusal).splitlines()[0]
            failure = Failure(record.generation, FailureKind.INIT, host, None, why, EXIT_FAILED)
            halting.fail(transition, failure, Urgency.PROMPT)
    elif status.signalled is not None:
        halting.restart(
            transition, f"rank {status.signalled} on {host} got SIGTERM", Ending.SIGTERM
        )
    elif host in job.host_progress.unfinished and _is_halting(status):
        halting.restart(transition, f"{host} is halting, on an order that the store has lost")
    elif status.rendezvous and not record.rendezvous and job.is_first(host):
        transition.update(rendezvous=status.rendezvous)
        transition.resend_to_active()


def _name_stragglers(transition: Transition) -> None:
    job, due = transition.job, transition.job.stragglers.deadline
    if job.plan and due is not None and due <= transition.now:
        for straggler in job.stragglers.judge(job.plan, job.hosts):
            transition.log(EventKind.STRAGGLER, straggler.message)
            told = filter(job.is_active, sorted({job.plan.slots[0].host, straggler.host}))
            transition.send(told, Notice(straggler.message))


def _is_halting(status: HostStatus) -> bool:
    return status.stage is Stage.HALTED or status.held_at is not None or bool(status.unkillable)


def _on_barrier(transition: Transition, host: str, status: BarrierStatus) -> None:
    job = transition.job
    if job.barrier.update(host, status):
        for name, value in job.barrier.to_store.items():
            if decided_values.store(transition, name, value):
                # Agents remember it, in case the store is restored from a backup.
                transition.send(job.hosts, Decided(name, value))
        transition.send(filter(job.is_active, job.hosts), job.barrier.latest)
    elif status.ended < job.barrier.latest.ended:
        transition.send([host], job.barrier.latest)


def _restart(transition: Transition, asked: Layout, who: str) -> None:
    transition.update(layout=changed_layout(transition.job, asked))
    why = f"{who} asked for {asked}" if str(asked) else f"{who} asked"
    mesh = transition.job.record.wanted.mesh
    if asked.mesh and asked.mesh != mesh:
        why += f", taken as {mesh} since the job is elastic"
    halting.restart(transition, why)


def _recover(transition: Transition, recovered: Recovered) -> None:
    job, now = transition.job, transition.now
    transition.log(EventKind.RECOVERED, "a new coordinator took over the job")
    # Our own downtime counts against no one.
    for host in job.hosts:
        job.contact.expect(host, since=now, until=now + job.host_timeout)
    selection.keep_out_after_takeover(job, now)
    derive(job)
    job.host_progress.running_since = now - recovered.seconds_run
    if job.record.backoff:
        job.gathering.backoff_ends = now + job.record.backoff - recovered.seconds_since_begun
    if job.record.halt:
        job.host_progress.stop_clock(now)

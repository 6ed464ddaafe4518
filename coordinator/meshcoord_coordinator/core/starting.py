"""When a job starts a generation, and when it restarts to take in more hosts."""

from __future__ import annotations

from meshcoord_coordinator.core import halting
from meshcoord_coordinator.core.checks import checking
from meshcoord_coordinator.core.derived import derive
from meshcoord_coordinator.core.failures import restart_budget
from meshcoord_coordinator.core.failures.verdicts import truncate
from meshcoord_coordinator.core.hosts import departures, launch_clues, machines, membership
from meshcoord_coordinator.core.hosts.admission import odd_hosts
from meshcoord_coordinator.core.hosts.selection import best_plan, why_set_aside
from meshcoord_coordinator.core.state import Gathering, Job, WaitingFor
from meshcoord_coordinator.core.transition import EventKind, Transition
from meshcoord_coordinator.core.wait_reasons import waiting_reason
from meshcoord_protocol.errors import EXIT_FAILED, EXIT_STOPPED, UsageError
from meshcoord_protocol.job import Phase
from meshcoord_protocol.storage import Plan
from meshcoord_protocol.text import count

# Past this many, hosts' arguments are taken to differ by design, and aren't stored.
_MOST_LAUNCHES = 64
# How long a job that could start waits for the rest of a scheduler's tasks, to spread out.
_SCHEDULED_SECONDS = 30.0


def start_or_wait(transition: Transition) -> None:
    """Move on a job that is waiting: start it, end it, or note what it waits for."""
    job = transition.job
    if job.record.is_stopping:
        halting.end_as_stopped(transition)
    elif transition.is_deserted and not job.plan:
        why = "every host left before it had started"
        halting.end(transition, Phase.STOPPED, EXIT_STOPPED, why)
    elif transition.is_deserted or not (job.hosts or job.plan):
        _end_without_hosts(transition)
    elif (backoff_ends := job.gathering.backoff_ends) and backoff_ends > transition.now:
        _back_off(transition)
    elif not job.checks.running:
        restart_budget.end_backoff(transition)
        _try_to_start(transition)


def proceed(transition: Transition, last_call_has_ended: bool) -> None:
    """Move on a generation that has a plan, and isn't halting."""
    job = transition.job
    if job.record.phase is Phase.STARTING and not job.host_progress.unstarted:
        transition.enter(Phase.RUNNING)
        job.host_progress.running_since = transition.now
        transition.log(EventKind.RUNNING, "every host has started its workers")
        transition.record_timing("starting")
    if not job.host_progress.uninitialized:
        transition.record_timing("initializing")
        job.timed_since = None
    if not job.host_progress.unfinished:
        halting.end_as_succeeded(transition)
    elif last_call_has_ended:
        _grow(transition)


def _end_without_hosts(transition: Transition) -> None:
    record = transition.job.record
    is_latest = record.verdict and record.verdict.cause.generation == record.generation - 1
    verdict = truncate(record.verdict) if record.verdict and is_latest else None
    if transition.is_deserted and (not verdict or verdict.cause.preempted):
        halting.end(transition, Phase.STOPPED, EXIT_STOPPED, "every host was signalled", verdict)
    elif transition.is_deserted and verdict and verdict.cause.cut_short:
        why = f"every host was signalled, and it did not stop cleanly: {verdict}"
        halting.end(transition, Phase.STOPPED, EXIT_STOPPED, why, verdict)
    else:
        why = f"every host has gone, after {verdict}" if verdict else "every host has gone"
        halting.end(transition, Phase.FAILED, EXIT_FAILED, why, verdict)


def _back_off(transition: Transition) -> None:
    job = transition.job
    if job.gathering.waiting_for is not WaitingFor.BACKOFF:
        job.gathering.waiting_for, job.gathering.give_up_at = WaitingFor.BACKOFF, None
        transition.log(EventKind.WAITING, waiting_reason(job))
        transition.resend_orders(job.hosts)


def _try_to_start(transition: Transition) -> None:
    job, gathering = transition.job, transition.job.gathering
    timeout = job.record.spec.join_timeout
    is_out_of_time = gathering.give_up_at is not None and gathering.give_up_at <= transition.now
    if is_out_of_time:
        gathering.last_call_ends = None
    try:
        decision = _decide(transition)
    except UsageError as misfit:
        halting.end(transition, Phase.FAILED, misfit.exit_code, str(misfit))
        return
    if isinstance(decision, Plan):
        if job.plan is None and checking.holds_up_start(transition, decision):
            gathering.waiting_for, gathering.give_up_at = WaitingFor.CHECK, None
            transition.resend_orders(job.hosts)
        else:
            _start(transition, decision)
        return

    gathering.waiting_for = decision
    if gathering.give_up_at is None:
        gathering.give_up_at = transition.now + timeout
        job.disk.is_owed = job.plan is not None  # The wait may outlast the hosts that are left.
        transition.log(EventKind.WAITING, waiting_reason(job))
        transition.resend_orders(job.hosts)
    elif is_out_of_time:
        why = f"gave up after {timeout:g} s of {waiting_reason(job)}.\n{launch_clues.advice(job)}"
        halting.end(transition, Phase.FAILED, EXIT_FAILED, why)


def _decide(transition: Transition) -> Plan | WaitingFor:
    """The plan to start, or why there is none. Raises UsageError if the mesh can never fit."""
    job, spec = transition.job, transition.job.record.spec
    is_first_plan = job.plan is None
    more_may_join = job.gathering.last_call_ends is not None
    if len(job.hosts) < spec.fewest_hosts:
        return _what_is_missing(job)
    if more_may_join and len(job.hosts) < spec.nnodes + (spec.spares if is_first_plan else 0):
        return WaitingFor.LAST_CALL if _has_enough_in_contact(job) else _what_is_missing(job)

    if is_first_plan:
        for host, why in odd_hosts(job):
            membership.refuse(transition, host, why)
    if not (plan := best_plan(job)):
        return _what_is_missing(job)
    if more_may_join and is_first_plan and _uses_host_set_aside(job, plan):
        return WaitingFor.LAST_CALL
    return (is_first_plan and _why_wait_for_machines(transition, plan)) or plan


def _why_wait_for_machines(transition: Transition, plan: Plan) -> WaitingFor | None:
    """The agents on the coordinator's own machine are the first to come, and may fill the plan."""
    job, gathering = transition.job, transition.job.gathering
    unpinned = (job.hosts[name] for name in plan.host_ranks if job.hosts[name].node_rank is None)
    if not machines.first_on_each(unpinned)[1]:
        return None
    if job.missing_hosts and gathering.give_up_at is not None:
        timeout = job.record.spec.join_timeout
        until = gathering.give_up_at - max(0, timeout - _SCHEDULED_SECONDS)
        if transition.now < until:
            gathering.last_call_ends = until
            return WaitingFor.OTHER_MACHINES
    is_last_call = gathering.last_call_ends is not None and not gathering.scheduled
    return WaitingFor.LAST_CALL if is_last_call and machines.may_get_other_machines(job) else None


def _what_is_missing(job: Job) -> WaitingFor:
    spec = job.record.spec
    if len(job.hosts) >= spec.nnodes and next(iter(job.hosts.values())).tpu:
        return WaitingFor.WHOLE_TPU_SLICES
    if spec.is_elastic:
        return WaitingFor.SIZE_THAT_FITS if _has_enough_in_contact(job) else WaitingFor.MORE_HOSTS
    return WaitingFor.REPLACEMENTS if job.plan else WaitingFor.MORE_HOSTS


def _has_enough_in_contact(job: Job) -> bool:
    return job.hosts_at_hand >= job.record.spec.fewest_hosts


def _uses_host_set_aside(job: Job, plan: Plan) -> bool:
    return any(why_set_aside(job, job.hosts[host]) for host in plan.host_ranks)


def _start(transition: Transition, plan: Plan) -> None:
    job = transition.job
    for name in job.plan.host_ranks if job.plan else ():
        is_left_out = name in job.hosts and name not in plan.host_ranks
        if is_left_out and (why := why_set_aside(job, job.hosts[name])):
            transition.log(EventKind.WARNING, f"{name} is set aside: {why}")
    departures.on_new_plan(transition, plan)
    proven = job.record.grew_from or len((job.plan or plan).slots)
    transition.update(grew_from=proven if len(plan.slots) > proven else 0)
    if plan == job.plan:
        plan = job.plan  # It has worked out its ranks and its digest.
    else:
        job.plan = transition.change.plan = plan
    job.gathering = Gathering()
    transition.enter(Phase.STARTING)
    planned = [job.hosts[host] for host in plan.host_ranks]
    launches = sorted({host.launch for host in planned})
    transition.update(
        non_finite=None,
        strict=any(host.strict for host in planned),
        launches=tuple(launches) if len(launches) <= _MOST_LAUNCHES else (),
    )
    transition.record_timing("waiting")

    earlier_warnings = job.facts.warnings
    derive(job)
    for warning in job.facts.warnings:
        if warning not in earlier_warnings:
            transition.log(EventKind.WARNING, warning)
    hosts = count(len(plan.slots), "host")
    summary = f"mesh {plan.mesh}, {plan.mode}, on {hosts}, plan {plan.digest[:12]}"
    transition.log(EventKind.STARTING, summary)
    membership.warn_of_sharing(transition, job.hosts.values())
    transition.resend_orders(job.hosts)


def _grow(transition: Transition) -> None:
    job = transition.job
    assert job.plan
    size = len(job.plan.slots)
    # Once a host has finished, the job is too near its end to be worth a restart.
    if size < job.record.spec.nnodes and len(job.host_progress.unfinished) == size:
        larger = best_plan(job)
        if larger and len(larger.slots) > size:
            halting.restart(transition, f"to grow from {size} to {len(larger.slots)} hosts")

"""The watch for hangs: when to sample the workers, what to report, and when to end a generation.

Agents say which ranks are quiet. A look at every rank then gives a `Stall`. Reporting or ending one
takes a second look, for which the hosts save their stacks and dumps.
"""

from __future__ import annotations

from dataclasses import replace
from math import inf

from meshcoord_coordinator.core import halting
from meshcoord_coordinator.core.stalls import auto_timeout
from meshcoord_coordinator.core.stalls.diagnosis import Diagnosis, Stall
from meshcoord_coordinator.core.stalls.hang_verdicts import hang_verdict, ranks_at_work
from meshcoord_coordinator.core.stalls.stack_requests import StackRequest
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import EventKind, Transition
from meshcoord_protocol.agent import Inspect, Notice, Overdue, Urgency
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.failure import Activity, Ranks
from meshcoord_protocol.job import Phase
from meshcoord_protocol.limits import BRIEF_OUTAGE_SECONDS
from meshcoord_protocol.stalls import REPORT_SECONDS, REPORT_STEPS, RankRange, Stuck
from meshcoord_protocol.text import duration, named_ranks

_ANSWER_SECONDS = 5.0
_LONGEST_TCP_BACKOFF = 120.0
# Between the two samples that prove a deadlock.
_PROOF_SECONDS = 5.0
# Between two looks: at the least, and more for each host; and at the most.
_LEAST_PAUSE, _PAUSE_PER_HOST, _LONGEST_PAUSE = 1.0, 0.001, 30.0
# A rank whose timeout fires ends its wait this much sooner than we hear of its failure.
_UNWINDING_SECONDS = 10.0
_MOST_RANGES = 2048


def request_stacks(transition: Transition, save: bool = False) -> None:
    """Ask for stacks, unless we are already doing so."""
    job, plan, check = transition.job, transition.job.plan, transition.job.hang_check
    if plan is None or job.record.phase is Phase.WAITING:
        raise UsageError(f"job {job.record.job} has no workers now: it is waiting for hosts.")
    if check.stack_request and check.stack_request.deadline is not None:
        return
    ranks = {host: plan.ranks_of(host) for host in plan.host_ranks}
    asked = [host for host in ranks if job.is_active(host) and host not in job.contact.absent]
    number = check.stack_request.order.number + 1 if check.stack_request else 1
    order = Inspect(job.record.generation, number, save)
    check.stack_request = StackRequest(order, ranks, asked, transition.now + _ANSWER_SECONDS)
    transition.send(asked, order)


def on_return(transition: Transition, host: str) -> None:
    """Make up for a host's absence, since its peers may have been waiting for its network."""
    job, check = transition.job, transition.job.hang_check
    away, spec = transition.now - job.contact.absent[host], job.record.spec
    timeout = auto_timeout.LEAST_SECONDS if spec.hang_timeout_is_auto else spec.hang_timeout
    if timeout and away >= BRIEF_OUTAGE_SECONDS and job.is_active(host):
        # TCP backs off for as long as an outage has lasted, and only then can a step begin.
        grace = min(away, _LONGEST_TCP_BACKOFF) + min(away, timeout)
        check.recheck_at = max(check.recheck_at or 0, transition.now + grace)


def resend_request(transition: Transition, host: str) -> None:
    request = transition.job.hang_check.stack_request
    if request and request.deadline is not None and host in request.unanswered:
        transition.send([host], request.order)


def on_change(transition: Transition) -> None:
    """Look again soon, since other ranks are quiet or have exited."""
    job, check = transition.job, transition.job.hang_check
    pause = _LEAST_PAUSE + _PAUSE_PER_HOST * len(job.hosts)
    check.look_at = min(check.look_at or inf, max(transition.now, check.looked_at + pause))


def on_timeout(transition: Transition) -> None:
    """See where the ranks are that a worker has given up on, before they are stopped."""
    check = transition.job.hang_check
    if check.timed_out:
        return
    if transition.now - check.stall_ended_at > _UNWINDING_SECONDS:
        check.stall = None
    check.timed_out = True
    request_stacks(transition, save=True)


def watch(transition: Transition) -> None:
    """Sample the workers when that is due, and judge the samples once they are in."""
    job, check, now = transition.job, transition.job.hang_check, transition.now
    is_running = job.record.phase in (Phase.STARTING, Phase.RUNNING) and not job.record.halt
    stalled = job.host_progress.stalled
    is_quiet = is_running and bool(stalled or job.host_progress.quiet)
    if not is_quiet:
        _clear(transition, has_moved_on=is_running)
    if check.recheck_at is not None and check.recheck_at <= now:
        check.recheck_at = None
    # A host that is out of contact will explain the stall, one way or the other.
    may_look = is_quiet and check.recheck_at is None
    may_look = may_look and not any(map(job.is_active, job.contact.absent))

    request = check.stack_request
    if request and request.deadline is not None:
        if request.unanswered and request.deadline > now:
            check.is_looking = check.is_looking and may_look
            return
        request.deadline = None
        if check.is_looking and may_look:
            _judge(transition, request)
        elif check.timed_out and request.order.save and job.record.halt is Urgency.PATIENT:
            _end_patience(transition, request)
    check.is_looking = False
    if not may_look or job.record.halt or check.recheck_at is not None:
        check.look_at = None
    elif stalled or check.look_at is None or check.look_at <= now:
        check.is_looking, check.look_at, check.looked_at = True, None, now
        request_stacks(transition, save=bool(stalled) or check.acts_at <= now)


def _judge(transition: Transition, request: StackRequest) -> None:
    job, check, now = transition.job, transition.job.hang_check, transition.now
    assert job.plan
    stalled, diagnosis = job.host_progress.stalled, Diagnosis(job.plan, request)
    quiet = [rank for ranks in job.host_progress.quiet.values() for rank in ranks]
    stall = diagnosis.of(diagnosis.waiting if stalled else quiet)
    check.stall, check.stall_ended_at = stall, inf

    # In seconds from now.
    to_end, why, unnoticed_for = _time_to_end(transition, request, stall, quiet)
    to_report = _time_to_report(job, stall, quiet)
    if to_report > 0:
        _clear_report(transition)
    elif request.order.save or check.stuck:
        _report(transition, stall)
        to_report = inf
    if to_end <= 0 and not _is_debugged(transition, request) and request.order.save:
        verdict = hang_verdict(job, stall, why)
        if job.record.spec.hang_timeout_is_auto and not (stalled or stall.is_deadlock):
            auto_timeout.remember(transition, request, stall)
        halting.fail(transition, verdict.cause, Urgency.PROMPT, unnoticed_for)
        assert job.record.verdict
        transition.update(verdict=replace(verdict, timings=job.record.verdict.timings))
        return
    check.acts_at = now + max(_LEAST_PAUSE, min(to_end, to_report))
    check.look_at = min(check.look_at or inf, check.acts_at, now + _LONGEST_PAUSE)


def _end_patience(transition: Transition, request: StackRequest) -> None:
    """A rank that its peers have timed out on, and that is still at work, isn't about to fail."""
    job = transition.job
    statuses = job.host_progress.statuses.values()
    failed = {rank for each in statuses for rank in (*each.exits.victims, *each.exits.failed)}
    if not failed.issuperset(ranks_at_work(request)):
        halting.hurry(transition, Urgency.PROMPT)


def _time_to_end(
    transition: Transition, request: StackRequest, stall: Stall, quiet: list[int]
) -> tuple[float, str, float]:
    """How soon the generation must end if nothing changes, why, and how long it will have hung."""
    job, check, spec = transition.job, transition.job.hang_check, transition.job.record.spec
    if stalled := job.host_progress.stalled:
        if any(job.host_progress.statuses[host].overdue is Overdue.FIRST_STEP for host in stalled):
            timeout = spec.first_step_timeout or 0
            return 0, f"no first step within {timeout:g} s", timeout
        timeout = spec.hang_timeout or _ANSWER_SECONDS
        return 0, f"no step for {timeout:g} s", timeout

    if stall.is_at_exit:
        return _time_to_end_an_exit(job, request, stall)

    ends = [(inf, "", 0.0)]
    if not stall.is_deadlock:
        check.deadlock = None
    else:
        # A rank that had moved between the samples would have been idle for less long.
        if not check.deadlock or check.deadlock[0] != (stall.waiters, stall.culprits):
            check.deadlock = (stall.waiters, stall.culprits), transition.now
        seen_for = min(transition.now - check.deadlock[1], stall.seconds)
        ends.append((_PROOF_SECONDS - seen_for, "a deadlock", stall.seconds))
    has_stepped = any(stack.steps for stack in request.stacks)
    has_waited = not stall.may_be_work and not stall.waiters.isdisjoint(quiet)
    if spec.hang_timeout and has_stepped and has_waited:
        why = f"no progress for {spec.hang_timeout:g} s"
        ends.append((spec.hang_timeout - stall.seconds, why, stall.seconds))
    is_late = has_waited if stall.waiters else _owes_step(job)
    if spec.hang_timeout_is_auto and has_stepped and is_late:
        limit = auto_timeout.limit(job.record, request, stall)
        why = f"no progress for {limit:.0f} s, and no work that we can see (--hang-timeout auto)"
        ends.append((limit - auto_timeout.seconds_at_rest(request, stall), why, stall.seconds))
    return min(ends)


def _time_to_end_an_exit(job: Job, request: StackRequest, stall: Stall) -> tuple[float, str, float]:
    """An exit handler may upload or save, so only time at rest counts."""
    limit = job.record.spec.hang_timeout
    if stall.culprits and job.record.spec.hang_timeout_is_auto:
        limit = auto_timeout.limit(job.record, request, stall)
    if not (limit and stall.culprits):
        return inf, "", 0.0
    rest = min(stall.seconds, *(request.rest.get(rank, 0.0) for rank in stall.culprits))
    return limit - rest, f"no work that we can see for {limit:.0f} s", rest


def _owes_step(job: Job) -> bool:
    """Only a script that calls step() has told us that it isn't in a long last phase."""
    return bool(job.host_progress.progress and not job.host_progress.progress.is_inferred)


def _time_to_report(job: Job, stall: Stall, quiet: list[int]) -> float:
    progress = job.host_progress.progress
    is_awaited = stall.is_at_exit or not stall.waiters.isdisjoint(quiet) or _owes_step(job)
    if stall.seconds == inf or not is_awaited:
        return inf
    rate = progress.steps_per_second if progress else 0
    return max(REPORT_SECONDS, REPORT_STEPS / rate if rate else 0) - stall.seconds


def _is_debugged(transition: Transition, request: StackRequest) -> bool:
    """If so, put the end off. A rank that has left its debugger gets a whole timeout too."""
    check, spec = transition.job.hang_check, transition.job.record.spec
    debugged = [r for s in request.stacks if s.activity is Activity.DEBUGGED for r in s.ranks]
    if not (debugged or check.saw_debugger):
        return False
    if not check.saw_debugger:
        why = f"no progress, but no hang: a debugger has {named_ranks(debugged)}"
        _announce(transition, EventKind.WARNING, why)
    patience = spec.hang_timeout or spec.first_step_timeout or _LONGEST_PAUSE
    check.saw_debugger, check.recheck_at = bool(debugged), transition.now + patience
    return True


def _report(transition: Transition, stall: Stall) -> None:
    job, check = transition.job, transition.job.hang_check
    assert job.plan
    ranks, earlier = Ranks.of(stall.culprits).first, check.stuck
    hosts = tuple(dict.fromkeys(map(job.plan.host_of, ranks)))
    waiters = RankRange.covering(stall.waiters)[:_MOST_RANGES]
    check.stuck = Stuck(
        stall.seconds, ranks, hosts, stall.operation, stall.group, stall.message, waiters
    )
    check.stuck_since = transition.now - stall.seconds
    if not earlier or earlier.ranks != ranks:
        news = f"no progress for {duration(stall.seconds)}: {stall.message}"
        _announce(transition, EventKind.STUCK, news, heading="stuck: ")


def _clear_report(transition: Transition) -> None:
    check = transition.job.hang_check
    if check.stuck:
        check.stuck = None
        news = f"no longer stuck, after {duration(transition.now - check.stuck_since)}"
        _announce(transition, EventKind.RUNNING, news)


def _announce(transition: Transition, kind: EventKind, news: str, heading: str = "") -> None:
    job = transition.job
    transition.log(kind, news)
    transition.send(filter(job.is_active, job.hosts), Notice(heading + news))


def _clear(transition: Transition, has_moved_on: bool) -> None:
    check = transition.job.hang_check
    if has_moved_on:
        _clear_report(transition)
    check.stuck = check.deadlock = None
    check.saw_debugger, check.acts_at = False, inf
    check.stall_ended_at = min(check.stall_ended_at, transition.now)

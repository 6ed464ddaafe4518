"""How a generation ends, by failure or by request, and what comes after it."""

from __future__ import annotations

from dataclasses import replace

from meshcoord_coordinator.core.checks.progress import CheckProgress
from meshcoord_coordinator.core.failures import restart_budget
from meshcoord_coordinator.core.failures.verdicts import final_verdict, hosts_at_bad_link, truncate
from meshcoord_coordinator.core.hosts import selection
from meshcoord_coordinator.core.hosts.contact import Contact
from meshcoord_coordinator.core.snapshots import disk, passing_over
from meshcoord_coordinator.core.snapshots.inventory import Inventory
from meshcoord_coordinator.core.stalls.stragglers import StragglerCheck
from meshcoord_coordinator.core.state import Gathering, HangCheck, Job
from meshcoord_coordinator.core.transition import EventKind, Transition
from meshcoord_protocol.agent import Urgency
from meshcoord_protocol.errors import EXIT_FAILED, EXIT_STOPPED, EXIT_SUCCEEDED
from meshcoord_protocol.failure import Failure, FailureKind, Timings, Verdict
from meshcoord_protocol.job import Outcome, Phase
from meshcoord_protocol.rules.failure_priority import likelier_cause
from meshcoord_protocol.storage import Ending
from meshcoord_protocol.text import one_line

SIGNALLED = "its agent was signalled"

# A host's failures count against it for as long as they are among this many of the job's.
_BLAME_REMEMBERED = 8


def loss(job: Job, host: str, why: str, preempted: bool) -> Failure:
    """The failure that stands for a host's going."""
    generation, kind = job.record.generation, FailureKind.HOST_LOST
    return Failure(generation, kind, host, None, why, EXIT_FAILED, preempted=preempted)


def fail(
    transition: Transition, failure: Failure, urgency: Urgency, unnoticed_for: float = 0.0
) -> None:
    """Weigh a failure against those already known, and halt the generation."""
    record = transition.job.record
    if record.ending in (None, Ending.FAILURE):
        transition.update(ending=Ending.FAILURE)
        _blame(transition, likelier_cause(record.cause, failure), unnoticed_for)
    elif failure.cut_short or not failure.lost_peer:
        # Ranks that stop on request may well lose each other. But a failed save must be told.
        earlier = None if record.cause and record.cause.preempted else record.cause
        _blame(transition, likelier_cause(earlier, failure), unnoticed_for)
    _halt(transition, urgency)


def preempt(transition: Transition, host: str) -> None:
    """Stop all ranks gracefully, since this host's agent has been signalled and will leave."""
    job, cause = transition.job, loss(transition.job, host, SIGNALLED, preempted=True)
    if not job.record.halt:
        transition.update(ending=job.record.ending or Ending.SIGTERM)
        _blame(transition, cause, 0.0)
        _halt(transition, Urgency.GRACEFUL)
    elif job.record.ending is Ending.FAILURE:
        _blame(transition, likelier_cause(job.record.cause, cause), 0.0)


def restart(transition: Transition, why: str, ending: Ending = Ending.RESTART) -> None:
    """Begin a planned restart, unless the generation is ending anyway."""
    transition.log(EventKind.RESTART, why)
    if transition.job.record.phase is not Phase.WAITING and not transition.job.record.halt:
        transition.job.timed_since = None
        transition.update(ending=transition.job.record.ending or ending)
        transition.enter(Phase.RESTARTING)
        _halt(transition, Urgency.GRACEFUL)


def stop(transition: Transition, at_once: bool, why: str) -> None:
    if not transition.job.record.is_stopping:
        transition.update(ending=Ending.STOP, stop_reason=why)
        transition.log(EventKind.STOPPING, why)
    if transition.job.record.phase is not Phase.WAITING:
        _halt(transition, Urgency.NOW if at_once else Urgency.GRACEFUL)


def hurry(transition: Transition, urgency: Urgency = Urgency.NOW) -> None:
    """Give the workers of a generation that is halting less time."""
    _halt(transition, urgency)


def proceed(transition: Transition) -> bool:
    """Move on a generation that is halting. Returns whether it has given way to the next."""
    job, host_progress = transition.job, transition.job.host_progress
    if not host_progress.unhalted:
        _conclude(transition)
    elif (
        job.record.stop_at is None
        and host_progress.held_at is not None
        and not host_progress.unheld
    ):
        # No rank has made this step yet, and none can until it has heard.
        transition.update(stop_at=host_progress.held_at + 1 if host_progress.held_at else 0)
        transition.resend_to_active()
    return job.record.phase is Phase.WAITING


def wait_for_generation(transition: Transition, generation: int) -> None:
    """Leave the current generation behind, and wait for this one's plan."""
    _forget_stalls(transition.job)
    if transition.job.record.phase is not Phase.WAITING:
        transition.enter(Phase.RESTARTING)
    transition.enter(Phase.WAITING)
    transition.update(
        generation=generation,
        rendezvous=None,
        halt=None,
        stop_at=None,
        ending=Ending.STOP if transition.job.record.is_stopping else None,
        retired=(),
    )


def end_as_succeeded(transition: Transition) -> None:
    end(transition, Phase.SUCCEEDED, EXIT_SUCCEEDED, "every worker exited with 0")


def end_as_stopped(transition: Transition) -> None:
    end(transition, Phase.STOPPED, EXIT_STOPPED, transition.job.record.stop_reason)


def end(
    transition: Transition, phase: Phase, code: int, message: str, verdict: Verdict | None = None
) -> None:
    """End the job. With work unfinished, that waits until its last snapshot is on disk."""
    job, outcome = transition.job, Outcome(phase, code, message, verdict)
    if phase is not Phase.SUCCEEDED and disk.write_last(transition):
        job.disk.outcome = job.disk.outcome or outcome
    else:
        end_now(transition, outcome)


def end_now(transition: Transition, outcome: Outcome) -> None:
    job = transition.job
    transition.enter(outcome.phase)
    transition.update(halt=None, outcome=outcome)
    transition.log(EventKind(outcome.phase.value), outcome.message)
    disk.on_end(transition)
    job.contact, job.gathering, job.kept_out = Contact(), Gathering(), {}
    job.snapshots, job.checks = Inventory(), CheckProgress()
    job.host_progress.non_finite_due = None
    _forget_stalls(job)
    transition.resend_orders(job.hosts)


def _blame(transition: Transition, cause: Failure, unnoticed_for: float) -> None:
    job, record = transition.job, transition.job.record
    if cause == record.cause:
        return
    timings = Timings(detecting=unnoticed_for)
    if record.verdict and record.cause:
        timings = record.verdict.timings
    else:
        job.timed_since = transition.now
    transition.update(verdict=Verdict(cause, timings=timings))
    job.host_progress.stop_clock(transition.now)
    if record.is_stopping:
        return
    is_counted = restart_budget.cost_of_restart(job) is restart_budget.Cost.COUNTED
    if not (is_counted and restart_budget.has_none_left(job)):
        transition.enter(Phase.RESTARTING)


def _halt(transition: Transition, urgency: Urgency) -> None:
    job = transition.job
    job.host_progress.stop_clock(transition.now)
    if job.record.halt is None or urgency > job.record.halt:
        transition.update(halt=urgency)
        transition.resend_to_active()


def _conclude(transition: Transition) -> None:
    """Settle what comes next, now that every host has halted or gone."""
    job = transition.job
    if not job.host_progress.unfinished:
        end_as_succeeded(transition)
        return
    verdict = _settle_verdict(transition) if job.record.cause else None
    cost = None if job.record.is_stopping else restart_budget.cost_of_restart(job)
    brief = verdict and truncate(verdict)

    is_orderly = job.record.halt is Urgency.GRACEFUL and verdict and verdict.cause.preempted
    if cost is None and verdict and not is_orderly:
        message = f"{job.record.stop_reason}, but not cleanly: {verdict}"
        end(transition, Phase.STOPPED, EXIT_STOPPED, message, brief)
    elif cost is None:
        end_as_stopped(transition)
    elif (why_not := restart_budget.why_no_restart(job, cost)) is not None:
        message = f"{verdict or 'a worker got SIGTERM'}\n{why_not}".rstrip()
        code = verdict.cause.exit_code if verdict else EXIT_FAILED
        end(transition, Phase.FAILED, code, message, brief)
    else:
        passing_over.on_restart(transition, verdict)
        restart_budget.charge(transition, cost)
        wait_for_generation(transition, job.record.generation + 1)


def _settle_verdict(transition: Transition) -> Verdict:
    job = transition.job
    transition.record_timing("stopping")
    verdict = final_verdict(job)
    if verdict.cause.preempted and job.record.stop_at:
        detail = f"{SIGNALLED}, so all ranks were stopped at one step"
        verdict = replace(verdict, cause=replace(verdict.cause, detail=detail))
    transition.update(verdict=verdict)
    kind = EventKind.RESTART if verdict.cause.preempted else EventKind.FAILURE
    transition.log(kind, str(verdict))
    is_gone_pod = job.record.submission and verdict.cause.host in job.record.retired
    if not (verdict.suspects or verdict.cause.cut_short or verdict.cause.preempted or is_gone_pod):
        _count_against(transition, verdict.cause.host)
        selection.keep_out_after_failure(job, verdict.cause.host, transition.now)
    for host in hosts_at_bad_link(job, verdict):
        _count_against(transition, host)
    # Whatever the cause, every host whose hardware has failed is set aside.
    for name, status in job.host_progress.statuses.items():
        if status.failure and status.failure.is_hosts_hardware and name in job.hosts:
            error = one_line(status.failure.detail)
            transition.store(replace(job.hosts[name], hardware_error=error))
            selection.keep_out_for_hardware(job, name, transition.now)
    return verdict


def _count_against(transition: Transition, host: str) -> None:
    transition.update(blamed=(*transition.job.record.blamed, host)[-_BLAME_REMEMBERED:])


def _forget_stalls(job: Job) -> None:
    request = job.hang_check.stack_request
    if request:
        request.deadline = None
    job.hang_check, job.stragglers = HangCheck(request), StragglerCheck()

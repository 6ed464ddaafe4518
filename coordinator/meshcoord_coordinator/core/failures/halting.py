"""How a generation ends, by failure or by request, and what comes after it."""

from __future__ import annotations

from dataclasses import replace

from meshcoord_coordinator.core.failures.verdicts import final_verdict, truncate
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import Transition
from meshcoord_protocol.agent import Urgency
from meshcoord_protocol.errors import EXIT_FAILED, EXIT_STOPPED, EXIT_SUCCEEDED
from meshcoord_protocol.failure import Failure, FailureKind, Timings, Verdict
from meshcoord_protocol.failure_priority import likelier_cause
from meshcoord_protocol.job import Outcome, Phase
from meshcoord_protocol.text import count

SIGNALLED = "its agent was signalled"

# A host's failures count against it for as long as they are among this many of the job's.
_BLAME_REMEMBERED = 8


def loss(job: Job, host: str, why: str) -> Failure:
    return Failure(job.record.generation, FailureKind.HOST_LOST, host, None, why, EXIT_FAILED)


def fail(
    transition: Transition, failure: Failure, urgency: Urgency, unnoticed_for: float = 0.0
) -> None:
    record = transition.job.record
    if not (record.stopping or record.planned):
        _blame(transition, likelier_cause(record.cause, failure), unnoticed_for)
    elif not failure.lost_peer:
        # Ranks that stop on request may well lose each other. But a failed save must be told.
        earlier = None if record.cause and record.cause.detail == SIGNALLED else record.cause
        _blame(transition, likelier_cause(earlier, failure), unnoticed_for)
    _halt(transition, urgency)


def preempt(transition: Transition, host: str) -> None:
    """The host's agent has been signalled, and will leave when its workers have."""
    job, cause = transition.job, loss(transition.job, host, SIGNALLED)
    if not job.record.halt:
        _blame(transition, cause, 0.0)
        transition.update(planned=True)
        _halt(transition, Urgency.GRACEFUL)
    elif not (job.record.stopping or job.record.planned):
        _blame(transition, likelier_cause(job.record.cause, cause), 0.0)


def restart(transition: Transition, why: str) -> None:
    """A planned restart. A generation that is ending anyway needs none."""
    transition.note("restart", why)
    if transition.job.record.phase is not Phase.WAITING and not transition.job.record.halt:
        transition.job.lap_began = None
        transition.update(planned=True, phase=Phase.RESTARTING)
        _halt(transition, Urgency.GRACEFUL)


def stop(transition: Transition, at_once: bool, why: str) -> None:
    if not transition.job.record.stopping:
        transition.update(stopping=why)
        transition.note("stopping", why)
    if transition.job.record.phase is not Phase.WAITING:
        _halt(transition, Urgency.NOW if at_once else Urgency.GRACEFUL)


def proceed(transition: Transition) -> bool:
    """For a generation that is halting. True if it has given way to the next."""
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


def end_as_succeeded(transition: Transition) -> None:
    end(transition, Phase.SUCCEEDED, EXIT_SUCCEEDED, "every worker exited with 0")


def end_as_stopped(transition: Transition) -> None:
    end(transition, Phase.STOPPED, EXIT_STOPPED, transition.job.record.stopping)


def end(
    transition: Transition, phase: Phase, code: int, message: str, verdict: Verdict | None = None
) -> None:
    job = transition.job
    transition.update(phase=phase, halt=None, outcome=Outcome(phase, code, message, verdict))
    transition.note(phase.value, message)
    job.absent.clear()
    job.hung_up.clear()
    job.give_up_at = job.announce_at = job.gather_until = None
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
        job.lap_began = transition.now
    transition.update(verdict=Verdict(cause, timings=timings))
    if _may_restart(job, cause) and not record.stopping:
        transition.update(phase=Phase.RESTARTING)


def _halt(transition: Transition, urgency: Urgency) -> None:
    job = transition.job
    if job.record.halt is None or urgency > job.record.halt:
        transition.update(halt=urgency)
        transition.resend_to_active()


def _conclude(transition: Transition) -> None:
    """Every host has halted or gone, so no likelier cause can turn up."""
    job = transition.job
    if not job.host_progress.unfinished:
        return end_as_succeeded(transition)
    if not job.record.cause:
        return (
            end_as_stopped(transition)
            if job.record.stopping
            else _next_generation(transition, spent=False)
        )

    transition.record_timing("stopping")
    verdict = final_verdict(job)
    if verdict.cause.detail == SIGNALLED and job.record.stop_at:
        detail = f"{SIGNALLED}, so all ranks were stopped at one step"
        verdict = replace(verdict, cause=replace(verdict.cause, detail=detail))
    cause = verdict.cause
    blamed = job.record.blamed if verdict.suspects else (*job.record.blamed, cause.host)
    transition.update(verdict=verdict, blamed=blamed[-_BLAME_REMEMBERED:])
    transition.note("failure", str(verdict))
    if job.record.stopping:
        message = f"{job.record.stopping}, but not cleanly: {verdict}"
        return end(transition, Phase.STOPPED, EXIT_STOPPED, message, truncate(verdict))
    if _may_restart(job, cause):
        return _next_generation(transition, spent=not _is_free(job, cause))
    allowed = job.record.spec.max_restarts
    spent = f"\nThat was after {count(allowed, 'restart')}, all that --max-restarts allows."
    message = f"{verdict}{spent if allowed else ''}"
    return end(transition, Phase.FAILED, cause.exit_code, message, truncate(verdict))


def _next_generation(transition: Transition, spent: bool) -> None:
    record = transition.job.record
    _forget_stalls(transition.job)
    transition.update(
        phase=Phase.WAITING,
        generation=record.generation + 1,
        restarts=record.restarts + spent,
        rendezvous=None,
        halt=None,
        stop_at=None,
        planned=False,
        retired=(),
    )


def _may_restart(job: Job, cause: Failure) -> bool:
    return _is_free(job, cause) or job.record.restarts < job.record.spec.max_restarts


def _is_free(job: Job, cause: Failure) -> bool:
    return job.record.planned or cause.kind is FailureKind.HOST_LOST


def _forget_stalls(job: Job) -> None:
    job.recheck_at, job.saw_debugger, job.suspects_hang = None, False, False
    if job.stack_request:
        job.stack_request.deadline = None

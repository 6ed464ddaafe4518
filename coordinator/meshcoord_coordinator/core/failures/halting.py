"""How a generation ends, by failure or by request, and what comes after it."""

from __future__ import annotations

from dataclasses import replace

from meshcoord_coordinator.core.failures.verdicts import brief, settled
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import Turn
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


def fail(turn: Turn, failure: Failure, urgency: Urgency, unnoticed_for: float = 0.0) -> None:
    record = turn.job.record
    if not (record.stopping or record.planned):
        _blame(turn, likelier_cause(record.cause, failure), unnoticed_for)
    elif not failure.lost_peer:
        # Ranks that stop on request may well lose each other. But a failed save must be told.
        earlier = None if record.cause and record.cause.detail == SIGNALLED else record.cause
        _blame(turn, likelier_cause(earlier, failure), unnoticed_for)
    _halt(turn, urgency)


def preempt(turn: Turn, host: str) -> None:
    """The host's agent has been signalled, and will leave when its workers have."""
    job, cause = turn.job, loss(turn.job, host, SIGNALLED)
    if not job.record.halt:
        _blame(turn, cause, 0.0)
        turn.update(planned=True)
        _halt(turn, Urgency.GRACEFUL)
    elif not (job.record.stopping or job.record.planned):
        _blame(turn, likelier_cause(job.record.cause, cause), 0.0)


def restart(turn: Turn, why: str) -> None:
    """A planned restart. A generation that is ending anyway needs none."""
    turn.note("restart", why)
    if turn.job.record.phase is not Phase.WAITING and not turn.job.record.halt:
        turn.job.lap_began = None
        turn.update(planned=True, phase=Phase.RESTARTING)
        _halt(turn, Urgency.GRACEFUL)


def stop(turn: Turn, at_once: bool, why: str) -> None:
    if not turn.job.record.stopping:
        turn.update(stopping=why)
        turn.note("stopping", why)
    if turn.job.record.phase is not Phase.WAITING:
        _halt(turn, Urgency.NOW if at_once else Urgency.GRACEFUL)


def proceed(turn: Turn) -> bool:
    """For a generation that is halting. True if it has given way to the next."""
    job, roll = turn.job, turn.job.roll
    if not roll.unhalted:
        _conclude(turn)
    elif job.record.stop_at is None and roll.held_at is not None and not roll.unheld:
        # No rank has made this step yet, and none can until it has heard.
        turn.update(stop_at=roll.held_at + 1 if roll.held_at else 0)
        turn.tell_active()
    return job.record.phase is Phase.WAITING


def end_as_succeeded(turn: Turn) -> None:
    end(turn, Phase.SUCCEEDED, EXIT_SUCCEEDED, "every worker exited with 0")


def end_as_stopped(turn: Turn) -> None:
    end(turn, Phase.STOPPED, EXIT_STOPPED, turn.job.record.stopping)


def end(turn: Turn, phase: Phase, code: int, message: str, verdict: Verdict | None = None) -> None:
    job = turn.job
    turn.update(phase=phase, halt=None, outcome=Outcome(phase, code, message, verdict))
    turn.note(phase.value, message)
    job.absent.clear()
    job.hung_up.clear()
    job.give_up_at = job.announce_at = job.gather_until = None
    _forget_stalls(job)
    turn.tell(job.hosts)


def _blame(turn: Turn, cause: Failure, unnoticed_for: float) -> None:
    job, record = turn.job, turn.job.record
    if cause == record.cause:
        return
    timings = Timings(detecting=unnoticed_for)
    if record.verdict and record.cause:
        timings = record.verdict.timings
    else:
        job.lap_began = turn.now
    turn.update(verdict=Verdict(cause, timings=timings))
    if _may_restart(job, cause) and not record.stopping:
        turn.update(phase=Phase.RESTARTING)


def _halt(turn: Turn, urgency: Urgency) -> None:
    job = turn.job
    if job.record.halt is None or urgency > job.record.halt:
        turn.update(halt=urgency)
        turn.tell_active()


def _conclude(turn: Turn) -> None:
    """Every host has halted or gone, so no likelier cause can turn up."""
    job = turn.job
    if not job.roll.unfinished:
        return end_as_succeeded(turn)
    if not job.record.cause:
        return end_as_stopped(turn) if job.record.stopping else _next_generation(turn, spent=False)

    turn.lap("stopping")
    verdict = settled(job)
    if verdict.cause.detail == SIGNALLED and job.record.stop_at:
        detail = f"{SIGNALLED}, so all ranks were stopped at one step"
        verdict = replace(verdict, cause=replace(verdict.cause, detail=detail))
    cause = verdict.cause
    blamed = job.record.blamed if verdict.suspects else (*job.record.blamed, cause.host)
    turn.update(verdict=verdict, blamed=blamed[-_BLAME_REMEMBERED:])
    turn.note("failure", str(verdict))
    if job.record.stopping:
        message = f"{job.record.stopping}, but not cleanly: {verdict}"
        return end(turn, Phase.STOPPED, EXIT_STOPPED, message, brief(verdict))
    if _may_restart(job, cause):
        return _next_generation(turn, spent=not _is_free(job, cause))
    allowed = job.record.spec.max_restarts
    spent = f"\nThat was after {count(allowed, 'restart')}, all that --max-restarts allows."
    message = f"{verdict}{spent if allowed else ''}"
    return end(turn, Phase.FAILED, cause.exit_code, message, brief(verdict))


def _next_generation(turn: Turn, spent: bool) -> None:
    record = turn.job.record
    _forget_stalls(turn.job)
    turn.update(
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
    if job.inquiry:
        job.inquiry.deadline = None

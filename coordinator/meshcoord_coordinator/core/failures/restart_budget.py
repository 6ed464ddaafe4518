"""Whether a generation that has ended early is followed by another, and how soon."""

from __future__ import annotations

from enum import Enum, auto

from meshcoord_coordinator.core.hosts.selection import has_failed_trial
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import Transition
from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.storage import Ending
from meshcoord_protocol.text import count

# Running for this long counts as progress, for a script that shows us no steps.
PROGRESS_SECONDS = 60.0
MOST_FREE_RESTARTS = 5
# It doubles, so the second and third restarts together outlast an outage of 30 s.
DEFAULT_BACKOFF = 10.0
# As a multiple of the first.
_LONGEST_BACKOFF = 6


class Cost(Enum):
    # An operator or the script asked for it, or the job grows.
    NOTHING = auto()
    # A host has gone or failed its trial, or SIGTERM came. It counts only without progress.
    FREE = auto()
    # It spends one of --max-restarts.
    COUNTED = auto()


def cost_of_restart(job: Job) -> Cost:
    record, cause = job.record, job.record.cause
    if record.ending is Ending.RESTART:
        return Cost.NOTHING
    if record.ending is Ending.SIGTERM:
        return Cost.FREE
    assert cause
    is_hosts_fault = cause.kind is FailureKind.HOST_LOST or has_failed_trial(job)
    return Cost.FREE if is_hosts_fault else Cost.COUNTED


def has_none_left(job: Job) -> bool:
    """Whether --max-restarts rules out another counted restart."""
    spec = job.record.spec
    spent = len(_recent_failures(job)) if spec.restart_window else job.record.restarts
    return spent >= spec.max_restarts


def why_no_restart(job: Job, cost: Cost) -> str | None:
    """None if the job may restart. Otherwise a sentence to follow the cause, which may be empty."""
    record, spec = job.record, job.record.spec
    if cost is Cost.COUNTED and has_none_left(job):
        if not spec.max_restarts:
            return ""
        used = count(spec.max_restarts, "restart")
        window = f" in {spec.restart_window:g} s" if spec.restart_window else ""
        return f"That was after {used}{window}, all that --max-restarts allows."
    if cost is Cost.COUNTED and record.cause and record.cause.is_permanent:
        return "It was not restarted, since it would fail in the same way again."
    is_last = record.free_restarts_in_a_row + 1 >= MOST_FREE_RESTARTS
    if cost is Cost.FREE and is_last and not _has_made_progress(job):
        return (
            f"That makes {MOST_FREE_RESTARTS} generations in a row that ended with no progress: "
            f"none passed the run's highest step, or ran for {PROGRESS_SECONDS:g} s."
        )
    return None


def charge(transition: Transition, cost: Cost) -> None:
    """Account for the generation that has ended, and for the restart that will follow."""
    job = transition.job
    transition.update(failure_ages=_recent_failures(job))
    if not has_failed_trial(job):
        transition.update(grew_from=0)
    if _has_made_progress(job):
        transition.update(free_restarts_in_a_row=0, failures_in_a_row=0)
        if has_new_step(job):
            transition.update(highest_step=job.host_progress.highest_step)
    elif cost is Cost.FREE:
        transition.update(free_restarts_in_a_row=job.record.free_restarts_in_a_row + 1)

    if cost is Cost.COUNTED:
        record = job.record
        transition.update(
            restarts=record.restarts + 1,
            failures_in_a_row=record.failures_in_a_row + 1,
            failure_ages=(*record.failure_ages, 0.0) if record.spec.restart_window else (),
        )
        if seconds := _backoff(job):
            transition.update(backoff=seconds)
            job.gathering.backoff_ends = transition.now + seconds


def end_backoff(transition: Transition) -> None:
    transition.job.gathering.backoff_ends = None
    if transition.job.record.backoff:
        transition.update(backoff=0.0)
        transition.record_timing("backing_off")


def _backoff(job: Job) -> float:
    failures, first = job.record.failures_in_a_row, job.record.spec.restart_backoff
    if failures < 2:
        return 0.0
    factor = min(1 << min(failures - 2, _LONGEST_BACKOFF), _LONGEST_BACKOFF)
    return factor * (DEFAULT_BACKOFF if first is None else first)


def _has_made_progress(job: Job) -> bool:
    return has_new_step(job) or job.host_progress.seconds_run >= PROGRESS_SECONDS


def has_new_step(job: Job) -> bool:
    step, highest = job.host_progress.highest_step, job.record.highest_step
    return step is not None and (highest is None or step > highest)


def _recent_failures(job: Job) -> tuple[float, ...]:
    """The ages of those in the window. Only running ages them, or backing off would never end."""
    window = job.record.spec.restart_window or 0
    ages = (age + job.host_progress.seconds_run for age in job.record.failure_ages)
    return tuple(age for age in ages if age < window)

"""What the person who looks at a job should do next. The terminal and the page say the same."""

import shlex

from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.job import Phase
from meshcoord_protocol.operator import JobStatus
from meshcoord_protocol.wording import duration

# A job looks stuck when it has made no step for this long, and for this many steps' time.
_QUIET_SECONDS, _QUIET_STEPS = 30, 10


def looks_stuck(status: JobStatus) -> bool:
    if status.phase is not Phase.RUNNING or not status.progress:
        return False
    rate = status.progress.steps_per_second
    return status.step_age > max(_QUIET_SECONDS, _QUIET_STEPS / rate if rate > 0 else 0)


def advice(status: JobStatus) -> str:
    """Empty if all is well."""
    job, verdict = shlex.quote(status.job), status.verdict
    stacks = f"`coordinator stacks {job}` shows where each rank is"
    if status.phase is Phase.WAITING:
        return (
            f"Start meshrun with --job {job} on the missing hosts, or see what it printed there. "
            f"The job gives up after {duration(status.spec.join_timeout)} of waiting."
        )
    if status.phase is Phase.FAILED and verdict:
        more = " and every rank's stack" if verdict.cause.kind is FailureKind.HANG else ""
        return f"`coordinator why {job}` has the last output{more}."
    if looks_stuck(status):
        return (
            f"Rank 0 has made no step for {duration(status.step_age)}. {stacks}, and "
            f"`coordinator restart {job}` starts them again."
        )
    if status.phase in (Phase.RUNNING, Phase.RESTARTING) and status.reason:
        return f"If this lasts, {stacks}."
    if status.phase is Phase.STARTING:
        return "If this lasts, see what meshrun has printed on those hosts."
    return ""

"""What the person who looks at a job should do next. The terminal and the page say the same."""

from __future__ import annotations

import shlex

from meshcoord_protocol.job import Phase, Progress
from meshcoord_protocol.operator import JobStatus
from meshcoord_protocol.text import duration

# A step is overdue when it has taken this long, and this many steps' time.
_QUIET_SECONDS, _QUIET_STEPS = 30, 10


def is_overdue(latest: Progress | None, age: float) -> bool:
    if latest is None or latest.is_inferred:
        return False  # The script may be compiling or evaluating, or have finished training.
    return is_long_for_a_step(latest, age)


def is_long_for_a_step(latest: Progress, age: float) -> bool:
    rate = latest.steps_per_second
    return age > max(_QUIET_SECONDS, _QUIET_STEPS / rate if rate > 0 else 0)


def looks_stuck(status: JobStatus) -> bool:
    is_late = is_overdue(status.progress, status.step_age or 0)
    return status.phase is Phase.RUNNING and (is_late or status.stuck is not None)


def advice(status: JobStatus) -> str:
    """What to do next about a job. It is empty if all is well."""
    job, verdict, age = shlex.quote(status.job), status.verdict, status.step_age or 0
    stacks = f"`coordinator stacks {job}` shows where each rank is"
    match status.phase:
        case Phase.WAITING if status.backs_off:
            return f"`coordinator restart {job}` starts it now."
        case Phase.WAITING:
            limit = f" It gives up in {duration(status.patience)}." if status.patience else ""
            start = f"Start meshrun with --job {job} on the missing hosts"
            return f"{start}, or see what it printed there.{limit}"
        case Phase.STARTING:
            return "If this lasts, see what meshrun has printed on those hosts."
        case Phase.RUNNING if looks_stuck(status):
            again = f"`coordinator restart {job}` starts them again"
            what, seconds = ("progress", status.stuck.seconds) if status.stuck else ("step", age)
            return f"There has been no {what} for {duration(seconds)}. {stacks}, and {again}."
        case Phase.RUNNING if not status.progress and age > _QUIET_SECONDS:
            return f"There is no step yet, after {duration(age)}. If that is unusual, {stacks}."
        case Phase.RUNNING if status.reason:
            return f"If this lasts, {stacks}."
        case Phase.RESTARTING:
            return f"If this lasts, {stacks}. They are killed when their time to stop is up."
        case Phase.FAILED if verdict and verdict.cause.rank is not None:
            return f"`coordinator why {job}` has the whole verdict."
    return ""

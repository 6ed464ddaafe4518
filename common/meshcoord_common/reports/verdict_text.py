"""Verdicts and stacks as text. Every agent and `coordinator why` print the same."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from meshcoord_protocol.failure import Activity, FailureKind, Stack, Timings, Verdict
from meshcoord_protocol.text import count, named_ranks, strip_control_characters

_ACTIVITIES = {
    Activity.DEBUGGED: "in a debugger",
    Activity.FROZEN: "suspended, or held in the kernel",
    Activity.UNKNOWN: "no answer",
    Activity.BUSY: "busy",
    Activity.BLOCKED: "blocked",
    Activity.WAITING: "waiting for other ranks",
    Activity.EXITED: "exited",
    Activity.EXITING: "past the end of its script",
}
_CUT_SHORT = "in a save or a handler; --shutdown-timeout would allow longer"
_STAGES = {
    "detecting": "to notice",
    "stopping": "to stop the workers",
    "backing_off": "backing off",
    "waiting": "waiting for hosts",
    "starting": "to start the workers",
    "initializing": "until all had come through init()",
}


def explain(verdict: Verdict) -> str:
    cause = verdict.cause
    why_victims = "waited for it" if cause.kind is FailureKind.HANG else "failed because of it"
    coords = ",".join(f"{each.axis}={each.position}" for each in verdict.coords)
    rows = {
        "coords": coords,
        "hardware": cause.is_hosts_hardware and f"host {cause.host} is faulty, not the script",
        "output": "\n".join(cause.output),
        "full log": verdict.log and f"{verdict.log} on host {cause.host}",
        "hosts gone": "\n".join(_departure_lines(verdict)),
        "suspects": verdict.suspects,
        "victims": verdict.victims and f"{verdict.victims} {why_victims}",
        "also failed": verdict.also_failed,
        "stopped by us": verdict.stopped,
        "cut short": verdict.cut_short and f"{verdict.cut_short}, {_CUT_SHORT}",
        "stacks": explain_stacks(verdict.stacks),
        "saved in": verdict.dumps,
        "state": verdict.restored and verdict.restored.message,
        "time": explain_timings(verdict.timings),
    }
    ending = "ended" if cause.preempted else "failed"
    lines = [f"generation {cause.generation} {ending}: {verdict}"]
    for heading, text in rows.items():
        for number, line in enumerate(str(text or "").splitlines()):
            lines.append(f"  {'' if number else heading:<13}  {line}".rstrip())
    return strip_control_characters("\n".join(lines))


def _departure_lines(verdict: Verdict) -> Iterator[str]:
    yield from map(str, verdict.departures)
    if others := verdict.departed - len(verdict.departures):
        yield f"and {count(others, 'more host')}"


def explain_timings(timings: Timings) -> str:
    taken = {text: s for stage, text in _STAGES.items() if (s := getattr(timings, stage))}
    parts = ", ".join(f"{seconds:.2f} s {stage}" for stage, seconds in taken.items())
    return f"{sum(taken.values()):.2f} s: {parts}" if len(taken) > 1 else parts


def explain_stacks(stacks: Sequence[Stack]) -> str:
    return strip_control_characters(
        "\n".join(line for stack in stacks for line in _stack_lines(stack))
    )


def _stack_lines(stack: Stack) -> Iterator[str]:
    after = f", after {count(stack.steps, 'step')}" if stack.steps else ""
    yield f"{named_ranks(stack.ranks)}: {_ACTIVITIES[stack.activity]}{after}"
    for frame in stack.frames:
        yield f'  File "{frame.file}", line {frame.line}, in {frame.function}'
        if frame.source:
            yield f"    {frame.source}"

"""When workers stall: take every rank's stack, then find the one that the others wait for."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

from meshcoord_coordinator.core.failures import halting
from meshcoord_coordinator.core.failures.stack_requests import StackRequest, merged
from meshcoord_coordinator.core.failures.verdicts import early_exit
from meshcoord_coordinator.core.transition import Transition
from meshcoord_protocol.agent import Inspect, Urgency
from meshcoord_protocol.errors import EXIT_FAILED, UsageError
from meshcoord_protocol.failure import Activity, Failure, FailureKind, Ranks, Stack
from meshcoord_protocol.job import Phase
from meshcoord_protocol.text import named_ranks

_ANSWER_SECONDS = 5.0
_STACKS_KEPT, _FRAMES_KEPT = 4, 4
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3|^<")

# A rank in an earlier tier is likelier to be the cause than any rank in a later one.
_TIERS = {
    Activity.FROZEN: 0,
    Activity.UNKNOWN: 1,
    Activity.BUSY: 1,
    Activity.BLOCKED: 1,
    Activity.EXITED: 1,
    Activity.WAITING: 2,
}
# All else being equal. A rank that is blocked may be in a collective that we didn't recognize.
_TIE_BREAK = {Activity.EXITED: 1, Activity.BLOCKED: 2}


def request_stacks(transition: Transition) -> None:
    """Ask for stacks, unless we are already doing so."""
    job, plan = transition.job, transition.job.plan
    if plan is None or job.record.phase is Phase.WAITING:
        raise UsageError(f"job {job.record.job} has no workers now: it is waiting for hosts.")
    if job.stack_request and job.stack_request.deadline is not None:
        return
    ranks = {host: plan.ranks_of(host) for host in plan.host_ranks}
    asked = [host for host in ranks if job.is_active(host) and host not in job.absent]
    number = job.stack_request.number + 1 if job.stack_request else 1
    job.stack_request = StackRequest(number, ranks, asked, transition.now + _ANSWER_SECONDS)
    transition.send(asked, Inspect(job.record.generation, number))


def watch(transition: Transition) -> None:
    job, stack_request = transition.job, transition.job.stack_request
    running = job.record.phase in (Phase.STARTING, Phase.RUNNING) and not job.record.halt
    # A host that is out of contact will explain the stall, one way or the other.
    stalled = running and job.host_progress.stalled and not any(map(job.is_active, job.absent))
    if not job.host_progress.stalled:
        job.saw_debugger = False
    if not stalled or (job.recheck_at is not None and job.recheck_at <= transition.now):
        job.recheck_at = None
    if not stalled:
        job.suspects_hang = False

    if stack_request and stack_request.deadline is not None:
        if stack_request.unanswered and stack_request.deadline > transition.now:
            return None
        stack_request.deadline = None
        if job.suspects_hang:
            job.suspects_hang = False
            return _judge(transition, stack_request.stacks)
    if stalled and job.recheck_at is None:
        job.suspects_hang = True
        request_stacks(transition)
    return None


def _judge(transition: Transition, stacks: list[Stack]) -> None:
    job, timeout = transition.job, transition.job.record.spec.hang_timeout or _ANSWER_SECONDS
    assert job.plan
    debugged = [rank for s in stacks if s.activity is Activity.DEBUGGED for rank in s.ranks]
    # A rank that has just left its debugger gets a whole timeout for its next step.
    if debugged or job.saw_debugger:
        if not job.saw_debugger:
            transition.note(
                "warning", f"no progress, but no hang: a debugger has {named_ranks(debugged)}"
            )
        job.saw_debugger, job.recheck_at = bool(debugged), transition.now + timeout
        return

    culprits = _stuck(stacks)
    ranks = sorted(rank for stack in culprits for rank in stack.ranks)
    detail = f"no step for {timeout:g} s"
    if len(ranks) == 1:
        detail += _location(culprits[0])
    host, generation = job.plan.host_of(ranks[0]), job.record.generation
    cause = Failure(generation, FailureKind.HANG, host, ranks[0], detail, EXIT_FAILED)
    if len(ranks) == 1 and culprits[0].activity is Activity.EXITED:
        cause = early_exit(job, ranks[0])
    halting.fail(transition, cause, Urgency.PROMPT, unnoticed_for=timeout)

    assert job.record.verdict
    living = {rank for s in stacks if s.activity is not Activity.EXITED for rank in s.ranks}
    shown = sorted(merged(stacks), key=lambda stack: ranks[0] not in stack.ranks)[:_STACKS_KEPT]
    verdict = replace(
        job.record.verdict,
        suspects=Ranks.of(ranks if len(ranks) > 1 else ()),
        victims=Ranks.of(living.difference(ranks)),
        stacks=tuple(map(_abridged, shown)),
    )
    transition.update(verdict=verdict)


def _stuck(stacks: list[Stack]) -> list[Stack]:
    """Not every wait for a peer can be recognized. So among the ranks that aren't known to wait,
    take those that are furthest behind, and of them those that are where the fewest others are."""
    company: Counter[object] = Counter()
    for stack in stacks:
        company[stack.frames or stack.activity] += len(stack.ranks)

    def blame_order(stack: Stack) -> tuple[int, int, int, int]:
        alike = company[stack.frames or stack.activity]
        return _TIERS[stack.activity], stack.steps, alike, _TIE_BREAK.get(stack.activity, 0)

    least = min(map(blame_order, stacks))
    return [stack for stack in stacks if blame_order(stack) == least]


def _location(stack: Stack) -> str:
    if stack.activity is Activity.FROZEN:
        return ", as it is suspended or held in the kernel"
    frames = [frame for frame in stack.frames if not _LIBRARY.search(frame.file)] or stack.frames
    return "".join(f", at {f.file}:{f.line} in {f.function}" for f in frames[-1:])


def _abridged(stack: Stack) -> Stack:
    """The innermost frames, and the innermost of the user's own."""
    frames, everywhere = stack.frames, range(len(stack.frames))
    users = [index for index in everywhere if not _LIBRARY.search(frames[index].file)]
    kept = sorted({*users[-_FRAMES_KEPT:], *everywhere[-_FRAMES_KEPT:]})
    return replace(stack, frames=tuple(frames[index] for index in kept))

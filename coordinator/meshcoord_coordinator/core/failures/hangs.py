"""Hang detection: it takes every rank's stack, and finds the one that the others wait for."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

from meshcoord_coordinator.core.failures import halting
from meshcoord_coordinator.core.failures.stack_requests import StackRequest, merged
from meshcoord_coordinator.core.failures.verdicts import early_exit
from meshcoord_coordinator.core.transition import EventKind, Transition
from meshcoord_protocol.agent import Inspect, Urgency
from meshcoord_protocol.errors import EXIT_FAILED, UsageError
from meshcoord_protocol.failure import Activity, Failure, FailureKind, Ranks, Stack
from meshcoord_protocol.job import Phase
from meshcoord_protocol.limits import BRIEF_OUTAGE_SECONDS
from meshcoord_protocol.text import named_ranks

_ANSWER_SECONDS = 5.0
_LONGEST_TCP_BACKOFF = 120.0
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
    job, plan, check = transition.job, transition.job.plan, transition.job.hang_check
    if plan is None or job.record.phase is Phase.WAITING:
        raise UsageError(f"job {job.record.job} has no workers now: it is waiting for hosts.")
    if check.stack_request and check.stack_request.deadline is not None:
        return
    ranks = {host: plan.ranks_of(host) for host in plan.host_ranks}
    asked = [host for host in ranks if job.is_active(host) and host not in job.contact.absent]
    number = check.stack_request.number + 1 if check.stack_request else 1
    check.stack_request = StackRequest(number, ranks, asked, transition.now + _ANSWER_SECONDS)
    transition.send(asked, Inspect(job.record.generation, number))


def on_return(transition: Transition, host: str) -> None:
    """Make up for a host's absence, since its peers may have been waiting for its network."""
    job, check = transition.job, transition.job.hang_check
    away, timeout = transition.now - job.contact.absent[host], job.record.spec.hang_timeout
    if timeout and away >= BRIEF_OUTAGE_SECONDS and job.is_active(host):
        # TCP backs off for as long as an outage has lasted, and only then can a step begin.
        grace = min(away, _LONGEST_TCP_BACKOFF) + min(away, timeout)
        check.recheck_at = max(check.recheck_at or 0, transition.now + grace)


def resend_request(transition: Transition, host: str) -> None:
    request = transition.job.hang_check.stack_request
    if request and request.deadline is not None and host in request.unanswered:
        transition.send([host], Inspect(transition.job.record.generation, request.number))


def watch(transition: Transition) -> None:
    """Ask for the stacks of workers that have stalled, and judge them once they are in."""
    job, check = transition.job, transition.job.hang_check
    is_running = job.record.phase in (Phase.STARTING, Phase.RUNNING) and not job.record.halt
    stalled = job.host_progress.stalled
    # A host that is out of contact will explain the stall, one way or the other.
    may_hang = is_running and stalled and not any(map(job.is_active, job.contact.absent))
    if not stalled:
        check.saw_debugger = False
    if check.recheck_at is not None and check.recheck_at <= transition.now:
        check.recheck_at = None
    if not (is_running and stalled) or check.recheck_at is not None:
        check.suspects_hang = False

    if (request := check.stack_request) and request.deadline is not None:
        if request.unanswered and request.deadline > transition.now:
            return
        request.deadline = None
        was_suspected, check.suspects_hang = check.suspects_hang, False
        if was_suspected and may_hang:
            _judge(transition, request.stacks)
            return
    if may_hang and check.recheck_at is None:
        check.suspects_hang = True
        request_stacks(transition)


def _judge(transition: Transition, stacks: list[Stack]) -> None:
    job, timeout = transition.job, transition.job.record.spec.hang_timeout or _ANSWER_SECONDS
    assert job.plan
    debugged = [rank for s in stacks if s.activity is Activity.DEBUGGED for rank in s.ranks]
    # A rank that has just left its debugger gets a whole timeout for its next step.
    check = job.hang_check
    if debugged or check.saw_debugger:
        if not check.saw_debugger:
            why = f"no progress, but no hang: a debugger has {named_ranks(debugged)}"
            transition.log(EventKind.WARNING, why)
        check.saw_debugger, check.recheck_at = bool(debugged), transition.now + timeout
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
    """The stacks of the ranks that the others most likely wait for.

    Not every wait for a peer can be recognized. So among the ranks that aren't known to wait, we
    take those that are furthest behind, and of them those that are where the fewest others are.
    """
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
    """The stack with only its innermost frames, and the innermost of the user's own."""
    frames, everywhere = stack.frames, range(len(stack.frames))
    users = [index for index in everywhere if not _LIBRARY.search(frames[index].file)]
    kept = sorted({*users[-_FRAMES_KEPT:], *everywhere[-_FRAMES_KEPT:]})
    return replace(stack, frames=tuple(frames[index] for index in kept))

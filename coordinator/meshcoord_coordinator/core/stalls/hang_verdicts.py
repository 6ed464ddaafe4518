"""The verdict on a hang, whether we ended it or the script's own timeout did."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from meshcoord_coordinator.core.stalls.diagnosis import Diagnosis, Stall, users_frames
from meshcoord_coordinator.core.stalls.stack_requests import StackRequest, merged
from meshcoord_coordinator.core.state import Job
from meshcoord_protocol.errors import EXIT_FAILED
from meshcoord_protocol.failure import Activity, Failure, FailureKind, Ranks, Stack, Verdict
from meshcoord_protocol.text import one_line

_STACKS_KEPT, _FRAMES_KEPT = 4, 4


def hang_verdict(job: Job, stall: Stall, why: str) -> Verdict:
    """`why` is our reason to end it. The stacks are those of the latest request."""
    request = job.hang_check.stack_request
    assert job.plan
    assert request
    stacks, ranks = request.stacks, stall.culprits or sorted(stall.waiters)
    exited = {rank for s in stacks if s.activity is Activity.EXITED for rank in s.ranks}
    kind, detail = FailureKind.HANG, f"{why}; {stall.message}"
    if stall.culprits == (ranks[0],) and ranks[0] in exited and not stall.is_at_exit:
        kind, detail = (
            FailureKind.EXIT,
            f"code 0, while the others still needed it; {stall.message}",
        )
    host = job.plan.host_of(ranks[0])
    folder = request.saved_in.get(host)
    shown = sorted(merged(stacks), key=lambda stack: ranks[0] not in stack.ranks)[:_STACKS_KEPT]
    return Verdict(
        Failure(job.record.generation, kind, host, ranks[0], one_line(detail), EXIT_FAILED),
        suspects=Ranks.of(ranks if len(stall.culprits) != 1 else ()),
        victims=Ranks.of(set(range(job.plan.world_size)).difference(exited, ranks)),
        stacks=tuple(map(_abridged, shown)),
        dumps=f"{folder} on host {host}" if folder else "",
    )


def after_timeout(job: Job, silent: Collection[int], victims: Collection[int]) -> Verdict | None:
    """Blame the ranks that never came, if those that didn't complain show which they are."""
    check, verdict = job.hang_check, job.record.verdict
    assert job.plan
    assert verdict
    if not (check.timed_out and check.stack_request):
        return None
    diagnosis = Diagnosis(job.plan, check.stack_request)
    absent = tuple(rank for rank in ranks_at_work(check.stack_request) if rank in silent)
    # A look from before the timeout has the waiting ranks' numbers too.
    if (stall := check.stall) is None or stall.culprits != absent:
        if not absent:
            return None
        message = f"{diagnosis.whereabouts(absent)}, never came"
        stall = Stall(message, absent, frozenset(victims), 0.0)
    hang = hang_verdict(job, stall, f"rank {verdict.cause.rank} timed out")
    # What ended the generation is still that rank's error.
    cause = replace(hang.cause, exit_code=verdict.cause.exit_code, output=verdict.cause.output)
    waited = {*victims, *hang.victims.first}.difference(absent or stall.waiters)
    # The others' stacks are of their exits.
    shown = tuple(s for s in hang.stacks if not set(victims).issuperset(s.ranks)) or hang.stacks
    return replace(
        hang, cause=cause, victims=Ranks.of(waited), stacks=shown, timings=verdict.timings
    )


def ranks_at_work(request: StackRequest) -> list[int]:
    """Those that are known neither to have exited nor to wait for others."""
    at_work = (
        Activity.BUSY,
        Activity.BLOCKED,
        Activity.FROZEN,
        Activity.DEBUGGED,
        Activity.EXITING,
    )
    return sorted(
        rank for each in request.stacks if each.activity in at_work for rank in each.ranks
    )


def _abridged(stack: Stack) -> Stack:
    """The stack with only its innermost frames, and the innermost of the user's own."""
    frames = stack.frames
    kept = {id(f) for some in (users_frames(frames), frames) for f in some[-_FRAMES_KEPT:]}
    return replace(stack, frames=tuple(frame for frame in frames if id(frame) in kept))

"""`--hang-timeout auto`: a stall that far outlasts every pause, with no rank at work."""

from __future__ import annotations

from meshcoord_coordinator.core.stalls.diagnosis import Stall, users_frames
from meshcoord_coordinator.core.stalls.stack_requests import StackRequest
from meshcoord_coordinator.core.transition import Transition
from meshcoord_protocol.failure import Activity
from meshcoord_protocol.storage import Record
from meshcoord_protocol.text import one_line

LEAST_SECONDS = 5.0
_PAUSES = 3
_STALLS_REMEMBERED = 32


def limit(record: Record, request: StackRequest, stall: Stall) -> float:
    """It doubles each time, since a sound script may sleep at that place for longer."""
    times = record.stalls_ended.count(_place(request, stall))
    return max(LEAST_SECONDS, _PAUSES * request.longest_pause) * (1 << times)


def seconds_at_rest(request: StackRequest, stall: Stall) -> float:
    """Of the ranks that could be awaited. A GPU's wait spins, so waiters count only if all wait."""
    living = [s for s in request.stacks if s.activity is not Activity.EXITED]
    ranks = {rank for stack in living for rank in stack.ranks}
    awaited = ranks.difference(stall.waiters).union(ranks.intersection(stall.culprits)) or ranks
    return min(stall.seconds, min((request.rest.get(rank, 0.0) for rank in awaited), default=0.0))


def remember(transition: Transition, request: StackRequest, stall: Stall) -> None:
    places = (*transition.job.record.stalls_ended, _place(request, stall))
    transition.update(stalls_ended=places[-_STALLS_REMEMBERED:])


def _place(request: StackRequest, stall: Stall) -> str:
    """A function, and no line, since a loop that polls is found on any of its lines."""
    rank = min(stall.culprits or stall.waiters, default=0)
    frames = next(stack.frames for stack in request.stacks if rank in stack.ranks)
    frames = tuple(users_frames(frames)) or frames
    return one_line(f"{frames[-1].function} in {frames[-1].file}") if frames else ""

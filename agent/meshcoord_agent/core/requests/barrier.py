"""One host's side of the barriers: its workers' arrivals, folded into one message."""

from __future__ import annotations

from dataclasses import dataclass, replace

from meshcoord_agent.core.effects import Answer
from meshcoord_agent.core.reaction import NEVER, Reaction
from meshcoord_protocol.agent import Arrival, BarrierResult, BarrierStatus
from meshcoord_protocol.job import Assignment, BarrierFailure
from meshcoord_protocol.worker import EnterBarrier, Passed

# Arrivals are held this long, in the hope that the host's other workers are close behind.
_FOLD_SECONDS = 0.05
# How long the coordinator has, after a timeout, to say who is missing.
_ANSWER_SECONDS = 3.0


@dataclass
class _Waiter:
    rank: int
    # It lists no ranks, so that waiters who are alike have equal ones.
    arrival: Arrival
    deadline: float
    has_expired: bool = False


class HostBarrier:
    def __init__(self, assignment: Assignment) -> None:
        self._ranks = assignment.ranks
        self._latest = BarrierResult(assignment.generation, ended=0, passed=0)
        # By the number of the request.
        self._waiters: dict[int, _Waiter] = {}
        self._exited: list[int] = []
        self._stream_is_new = False
        self._send_at = NEVER

    @property
    def deadline(self) -> float:
        return min([self._send_at, *(waiter.deadline for waiter in self._waiters.values())])

    def enter(self, reaction: Reaction, number: int, rank: int, entry: EnterBarrier) -> None:
        """Raises UsageError if the entry is past a limit."""
        arrival = Arrival(entry.name, (), payload=entry.payload, store_as=entry.store_as)
        if any(waiter.rank == rank for waiter in self._waiters.values()):
            message = f"rank {rank} is already waiting at a barrier."
            reaction.do(Answer(number, BarrierFailure(entry.name, message, ())))
            return
        self._waiters[number] = _Waiter(rank, arrival, reaction.now + entry.timeout)
        all_are_here = len(self._waiters) == len(self._ranks)
        self._send_within(reaction, 0 if all_are_here else _FOLD_SECONDS)

    def leave(self, reaction: Reaction, number: int) -> None:
        if self._waiters.pop(number, None):
            self._send_within(reaction, 0)

    def on_clean_exit(self, reaction: Reaction, rank: int) -> None:
        self._exited.append(rank)
        self._send_within(reaction, _FOLD_SECONDS)

    def on_result(self, reaction: Reaction, result: BarrierResult) -> None:
        if result.generation != self._latest.generation or result.ended <= self._latest.ended:
            return
        was_passed = result.passed > self._latest.passed
        self._latest, self._stream_is_new = result, False
        failures = {failure.name: failure for failure in result.failures}
        for number, waiter in list(self._waiters.items()):
            reply = Passed(result.variants) if was_passed else failures.get(waiter.arrival.name)
            if reply:
                reaction.do(Answer(number, reply))
                del self._waiters[number]
        if self._waiters:
            self._send_within(reaction, 0)

    def resend(self, reaction: Reaction) -> None:
        """Tell a new stream's coordinator, which may have to pass our last result on to others."""
        self._stream_is_new = True
        self._send_within(reaction, 0)

    def proceed(self, reaction: Reaction) -> None:
        for number, waiter in list(self._waiters.items()):
            if reaction.now < waiter.deadline:
                continue
            if waiter.has_expired:
                reaction.do(Answer(number, self._unanswered(waiter.arrival.name)))
                del self._waiters[number]
            waiter.has_expired, waiter.deadline = True, reaction.now + _ANSWER_SECONDS
            self._send_within(reaction, 0)
        if reaction.now >= self._send_at:
            self._send_at = NEVER
            reaction.send(self._status())

    def _send_within(self, reaction: Reaction, seconds: float) -> None:
        self._send_at = min(self._send_at, reaction.now + seconds)

    def _status(self) -> BarrierStatus:
        alike: dict[Arrival, list[_Waiter]] = {}
        for waiter in self._waiters.values():
            alike.setdefault(waiter.arrival, []).append(waiter)
        arrivals = tuple(
            replace(
                arrival,
                ranks=tuple(waiter.rank for waiter in waiters),
                expired=any(waiter.has_expired for waiter in waiters),
            )
            for arrival, waiters in alike.items()
        )
        latest = self._latest
        variants = latest.variants if self._stream_is_new else ()
        return BarrierStatus(
            latest.generation, latest.ended, latest.passed, arrivals, tuple(self._exited), variants
        )

    def _unanswered(self, name: str) -> BarrierFailure:
        here = {waiter.rank for waiter in self._waiters.values() if waiter.arrival.name == name}
        message = f"barrier {name!r} timed out, and the coordinator can't be reached to say why."
        return BarrierFailure(name, message, tuple(r for r in self._ranks if r not in here))

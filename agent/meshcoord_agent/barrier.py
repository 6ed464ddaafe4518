"""One host's side of the barriers: its workers' arrivals, folded into one message."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from meshcoord_protocol.agent import Arrival, BarrierResult, BarrierStatus
from meshcoord_protocol.job import Assignment, BarrierFailure

# Arrivals are held this long, in the hope that the host's other workers are close behind.
_FOLD_SECONDS = 0.05
# How long the coordinator has, after a timeout, to say who is missing.
_ANSWER_SECONDS = 3.0


@dataclass(eq=False)
class _Waiter:
    name: str
    rank: int
    answer: asyncio.Future[BarrierFailure | None]
    expired: bool = False


class HostBarrier:
    def __init__(self, assignment: Assignment, send: Callable[[BarrierStatus], None]) -> None:
        self._ranks = assignment.ranks
        self._send = send
        self._latest = BarrierResult(assignment.generation, ended=0, passed=0)
        self._waiters: list[_Waiter] = []
        self._exited: list[int] = []
        self._timer: asyncio.TimerHandle | None = None

    async def enter(self, rank: int, name: str, timeout: float) -> BarrierFailure | None:
        if any(waiter.rank == rank for waiter in self._waiters):
            return BarrierFailure(name, f"rank {rank} is already waiting at a barrier.", ())
        waiter = _Waiter(name, rank, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        self._publish(at_once=len(self._waiters) == len(self._ranks))
        try:
            await asyncio.wait([waiter.answer], timeout=timeout)
            if not waiter.answer.done():
                waiter.expired = True
                self._publish(at_once=True)
                await asyncio.wait([waiter.answer], timeout=_ANSWER_SECONDS)
            return waiter.answer.result() if waiter.answer.done() else self._unanswered(name)
        finally:
            if waiter in self._waiters:
                self._waiters.remove(waiter)
                self._publish(at_once=True)

    def worker_finished(self, rank: int) -> None:
        self._exited.append(rank)
        self._publish(at_once=False)

    def hear(self, result: BarrierResult) -> None:
        if result.generation != self._latest.generation or result.ended <= self._latest.ended:
            return
        passed, self._latest = result.passed > self._latest.passed, result
        failures = {failure.name: failure for failure in result.failures}
        for waiter in list(self._waiters):
            if passed or waiter.name in failures:
                waiter.answer.set_result(None if passed else failures[waiter.name])
                self._waiters.remove(waiter)
        if self._waiters:
            self._publish(at_once=True)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._send = lambda _: None

    def status(self) -> BarrierStatus:
        arrivals = []
        for name in sorted({waiter.name for waiter in self._waiters}):
            here = [waiter for waiter in self._waiters if waiter.name == name]
            arrivals.append(
                Arrival(name, tuple(w.rank for w in here), any(w.expired for w in here))
            )
        latest = self._latest
        return BarrierStatus(
            latest.generation, latest.ended, latest.passed, tuple(arrivals), tuple(self._exited)
        )

    def _publish(self, at_once: bool) -> None:
        if at_once:
            if self._timer:
                self._timer.cancel()
            self._timer = None
            self._send(self.status())
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_FOLD_SECONDS, self._publish, True)

    def _unanswered(self, name: str) -> BarrierFailure:
        here = {waiter.rank for waiter in self._waiters if waiter.name == name}
        message = f"barrier {name!r} timed out, and the coordinator can't be reached to say why."
        return BarrierFailure(name, message, tuple(r for r in self._ranks if r not in here))

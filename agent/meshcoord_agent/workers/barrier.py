"""One host's side of the barriers: its workers' arrivals, folded into one message."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from meshcoord_protocol.agent import Arrival, BarrierResult, BarrierStatus
from meshcoord_protocol.job import Assignment, BarrierFailure
from meshcoord_protocol.worker import EnterBarrier, Passed

# Arrivals are held this long, in the hope that the host's other workers are close behind.
_FOLD_SECONDS = 0.05
# How long the coordinator has, after a timeout, to say who is missing.
_ANSWER_SECONDS = 3.0


@dataclass(eq=False)
class _Waiter:
    entry: EnterBarrier
    rank: int
    answer: asyncio.Future[BarrierFailure | Passed]
    expired: bool = False

    @property
    def name(self) -> str:
        return self.entry.name


class HostBarrier:
    def __init__(self, assignment: Assignment, send: Callable[[BarrierStatus], None]) -> None:
        self._ranks = assignment.ranks
        self._send = send
        self._latest = BarrierResult(assignment.generation, ended=0, passed=0)
        self._waiters: list[_Waiter] = []
        self._exited: list[int] = []
        self._stream_is_new = False
        self._timer: asyncio.TimerHandle | None = None

    async def enter(self, rank: int, entry: EnterBarrier) -> BarrierFailure | Passed:
        name = entry.name
        if any(waiter.rank == rank for waiter in self._waiters):
            return BarrierFailure(name, f"rank {rank} is already waiting at a barrier.", ())
        waiter = _Waiter(entry, rank, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        self._publish(at_once=len(self._waiters) == len(self._ranks))
        try:
            await asyncio.wait([waiter.answer], timeout=entry.timeout)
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
        self._stream_is_new = False
        passed, self._latest = result.passed > self._latest.passed, result
        failures = {failure.name: failure for failure in result.failures}
        for waiter in list(self._waiters):
            if passed or waiter.name in failures:
                waiter.answer.set_result(
                    Passed(result.variants) if passed else failures[waiter.name]
                )
                self._waiters.remove(waiter)
        if self._waiters:
            self._publish(at_once=True)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._send = lambda _: None

    def repeat(self) -> None:
        """For a new stream. Its coordinator may have to pass our last result on to other hosts."""
        self._stream_is_new = True
        self._publish(at_once=True)

    def _status(self) -> BarrierStatus:
        alike: dict[tuple[str, bytes, str], list[_Waiter]] = {}
        for waiter in self._waiters:
            alike.setdefault((waiter.name, waiter.entry.payload, waiter.entry.store_as), []).append(
                waiter
            )
        arrivals = tuple(
            Arrival(
                name, tuple(w.rank for w in here), any(w.expired for w in here), payload, store_as
            )
            for (name, payload, store_as), here in alike.items()
        )
        latest = self._latest
        variants = latest.variants if self._stream_is_new else ()
        return BarrierStatus(
            latest.generation, latest.ended, latest.passed, arrivals, tuple(self._exited), variants
        )

    def _publish(self, at_once: bool) -> None:
        if at_once:
            if self._timer:
                self._timer.cancel()
            self._timer = None
            self._send(self._status())
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_FOLD_SECONDS, self._publish, True)

    def _unanswered(self, name: str) -> BarrierFailure:
        here = {waiter.rank for waiter in self._waiters if waiter.name == name}
        message = f"barrier {name!r} timed out, and the coordinator can't be reached to say why."
        return BarrierFailure(name, message, tuple(r for r in self._ranks if r not in here))

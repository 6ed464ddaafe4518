"""Waiting for a condition on plain attributes, without polling."""

from __future__ import annotations

import asyncio
from collections.abc import Callable


class Condition:
    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def changed(self) -> None:
        while self._waiters:
            _wake(self._waiters.pop())

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Whether the condition came true in time. It is checked after each `changed`."""
        loop = asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + timeout
        while not condition() and (deadline is None or loop.time() < deadline):
            await self.next_change(None if deadline is None else deadline - loop.time())
        return bool(condition())

    async def next_change(self, timeout: float | None = None) -> None:
        loop = asyncio.get_running_loop()
        self._waiters.add(waiter := loop.create_future())
        timer = None if timeout is None else loop.call_later(timeout, _wake, waiter)
        try:
            await waiter
        finally:
            self._waiters.discard(waiter)
            if timer:
                timer.cancel()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():  # Its task may have been cancelled.
        waiter.set_result(None)

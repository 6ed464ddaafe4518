"""Waiting for a condition on plain attributes, without polling."""

from __future__ import annotations

import asyncio
from collections.abc import Callable


class Condition:
    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def changed(self) -> None:
        while self._waiters:
            self._waiters.pop().set_result(None)

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Whether the condition came true in time. It is checked after each `changed`."""
        loop = asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + timeout
        while not condition() and (deadline is None or loop.time() < deadline):
            self._waiters.add(waiter := loop.create_future())
            try:
                await asyncio.wait([waiter], timeout=deadline and deadline - loop.time())
            finally:
                self._waiters.discard(waiter)
        return bool(condition())

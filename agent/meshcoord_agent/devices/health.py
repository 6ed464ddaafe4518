"""Accelerators that fail after the agent has joined."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import NoReturn

from meshcoord_agent.devices.interface import Inventory
from meshcoord_protocol.job import Accelerator, DeviceKind

_EVERY_SECONDS = 60.0
_ANSWER_SECONDS = 1.0


class Health:
    def __init__(self, inventory: Inventory, on_change: Callable[[], None]) -> None:
        self.unhealthy: tuple[Accelerator, ...] = ()
        self._inventory = inventory
        self._on_change = on_change
        self._answered = asyncio.Event()
        self._answered.set()

    async def watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(_EVERY_SECONDS)
            await self.check()

    async def check(self) -> None:
        if self._answered.is_set() and self._inventory.kind is DeviceKind.CUDA:
            self._answered.clear()
            # Not the loop's executor: a sick driver may never answer, and we must still exit.
            loop = asyncio.get_running_loop()
            threading.Thread(target=self._ask, args=[loop], daemon=True).start()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._answered.wait(), _ANSWER_SECONDS)

    def _ask(self, loop: asyncio.AbstractEventLoop) -> None:
        unhealthy = self._inventory.unhealthy()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self._hear, unhealthy)

    def _hear(self, unhealthy: tuple[Accelerator, ...]) -> None:
        self._answered.set()
        if unhealthy != self.unhealthy:
            self.unhealthy = unhealthy
            self._on_change()

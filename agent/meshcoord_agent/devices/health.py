"""Asks the accelerators' driver for faults, without ever waiting for its answer."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable

from meshcoord_agent.core.events import HealthChecked
from meshcoord_agent.devices.interface import Inventory


class HealthProbe:
    def __init__(self, inventory: Inventory, emit: Callable[[HealthChecked], None]) -> None:
        self._inventory = inventory
        self._emit = emit
        self._loop = asyncio.get_running_loop()
        self._thread: threading.Thread | None = None

    def check(self) -> None:
        """Start a check, unless one is under way."""
        if not (self._thread and self._thread.is_alive()):
            # Not the loop's executor: a sick driver may never answer, and we must still exit.
            self._thread = threading.Thread(target=self._ask, daemon=True)
            self._thread.start()

    def _ask(self) -> None:
        answer = HealthChecked(self._inventory.unhealthy())
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._emit, answer)

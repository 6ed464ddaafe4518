"""File access during a stall or a stop, of which a full or hung disk may be the very cause."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def unless_disk_fails(access: Callable[[], T], seconds: float | None = 0.5) -> T | None:
    """Its result, or None if it fails or takes longer than that."""
    result: Future[T | None] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(access())
        except OSError:
            result.set_result(None)

    # Not asyncio's threads, for which the agent would wait as it exits.
    threading.Thread(target=run, daemon=True).start()
    with contextlib.suppress(asyncio.TimeoutError):
        return await asyncio.wait_for(asyncio.wrap_future(result), seconds)
    return None

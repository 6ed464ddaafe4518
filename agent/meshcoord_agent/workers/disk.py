"""File access during a stall or a stop, of which a full or hung disk may be the very cause."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar

from meshcoord_common.background import in_daemon_thread

T = TypeVar("T")


async def unless_disk_fails(access: Callable[[], T], seconds: float | None = 0.5) -> T | None:
    """Its result, or None if it fails or takes longer than that."""
    with contextlib.suppress(OSError, asyncio.TimeoutError):
        return await asyncio.wait_for(in_daemon_thread(access), seconds)
    return None

"""Work on a shared file system, which may be slow, or may never answer."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from meshcoord_common.background import in_daemon_thread
from meshcoord_protocol.errors import Error, Unavailable

T = TypeVar("T")

# For any one call. A sync of what we write between two calls then needs 4 MB/s.
PATIENCE_SECONDS = 60.0
_SLOW_SECONDS = 10.0


class GivenUp(Error):
    """Nobody waits for this thread's work any more."""


class Frozen(Unavailable):
    pass


class Progress:
    """What a thread and the task that waits for it know of each other."""

    def __init__(self) -> None:
        self.at = time.monotonic()
        self.is_given_up = False
        self.is_running = False

    def note(self) -> None:
        """The thread calls this between any two things that may block. Raises GivenUp."""
        if self.is_given_up:
            raise GivenUp
        self.at = time.monotonic()


async def in_thread(
    work: Callable[[Progress], T],
    patience: float = PATIENCE_SECONDS,
    on_slow: Callable[[], None] = lambda: None,
    progress: Progress | None = None,
) -> T:
    """Raises Frozen if the work makes no progress for that long. Its thread is left behind."""
    progress = progress or Progress()

    def run() -> T:
        try:
            return work(progress)
        finally:
            progress.is_running = False

    progress.is_running = True
    ended, is_slow = in_daemon_thread(run), False
    try:
        while not (await asyncio.wait([ended], timeout=min(1.0, patience)))[0]:
            silence = time.monotonic() - progress.at
            if silence >= patience:
                raise Frozen(f"the file system has not answered for {patience:g} s")
            if silence >= _SLOW_SECONDS and not is_slow:
                is_slow = True
                on_slow()
    finally:
        progress.is_given_up = True
        ended.cancel()
    return ended.result()


def in_words(error: Exception) -> str:
    if isinstance(error, FileExistsError):
        return f"{error.filename} is there, and is no folder"
    if isinstance(error, OSError):
        return f"the file system said: {error.strerror}"
    return str(error)

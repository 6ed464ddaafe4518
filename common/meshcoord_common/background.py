"""Tasks that nobody awaits. asyncio alone would let one die unnoticed, or be collected."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundTasks:
    def __init__(self, on_crash: Callable[[BaseException], None]) -> None:
        """`on_crash` gets the exception of any task that ends with one."""
        self._on_crash = on_crash
        self._tasks: set[asyncio.Task[object]] = set()

    def start(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def cancel_and_wait(self) -> None:
        self.cancel()
        await self.wait()

    async def wait(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _on_done(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_crash(error)


def in_daemon_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """For work that may block for ever, since an exit waits for asyncio's own threads."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    result.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)


def log_crash(error: BaseException) -> None:
    """An `on_crash` for work that the program can do without. It goes to the loop's handler."""
    context = {"message": "a background task crashed", "exception": error}
    asyncio.get_running_loop().call_exception_handler(context)

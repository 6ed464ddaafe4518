"""The agent's end of the hooks in `site/`: it takes workers' stacks, and hears their news."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

import psutil

from meshcoord_agent.core.effects import TakeStacks
from meshcoord_agent.core.events import (
    Event,
    Handler,
    HandlerChanged,
    StacksTaken,
    WorkerPrintedTraceback,
)
from meshcoord_agent.site import meshcoord_sigterm
from meshcoord_agent.site.meshcoord_stacks import SIGNAL, SOCKET_SUFFIX
from meshcoord_agent.template import linux
from meshcoord_agent.workers.server import peer_of, unix_server
from meshcoord_agent.workers.stack_parsing import classify, read_frames
from meshcoord_common.condition import Condition
from meshcoord_protocol.failure import Activity, Frame

_ANSWER_SECONDS = 3.0
_HEADING = b"Stack (most recent call first):\n"
_MOST_BYTES = 2**20
_HANDLER_NEWS = {
    meshcoord_sigterm.HANDLER_BEGAN: Handler.RUNNING,
    meshcoord_sigterm.HANDLER_RETURNED: Handler.RETURNED,
    meshcoord_sigterm.EXITING: Handler.IDLE,
}


@dataclass(eq=False)
class _Process:
    pid: int
    received: bytearray = field(default_factory=bytearray)
    handler: Handler = Handler.IDLE


class StackTaker:
    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        # By local rank, oldest first. Every Python that a worker starts offers its stack too.
        self._processes: dict[int, list[_Process]] = {}
        self._state = Condition()
        self._one_at_a_time = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def listening(self, socket_name: str) -> AsyncIterator[None]:
        async with unix_server(socket_name + SOCKET_SUFFIX, self._serve):
            yield

    def pythons_of(self, local_rank: int) -> list[int]:
        return [process.pid for process in self._processes.get(local_rank, ())]

    async def take(self, order: TakeStacks) -> None:
        async with self._one_at_a_time:
            stacks = await asyncio.gather(*(self._take(*each) for each in order.pids.items()))
        self._emit(StacksTaken(order.order, dict(zip(order.pids, stacks, strict=True))))

    async def _take(self, local_rank: int, pid: int) -> tuple[tuple[Frame, ...], Activity]:
        # The worker's own pid may be a wrapper's, and not the script's.
        offered = self._processes.get(local_rank)
        process = offered[0] if offered else _Process(pid)
        # Before the signal, which wakes it.
        state, channel = _kernels_view(process.pid)
        dump = b""
        if offered and state not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            dump = await self._dump(process)
        frames = await asyncio.to_thread(read_frames, dump.decode(errors="replace"))
        return frames, classify(frames, state, channel)

    async def _dump(self, process: _Process) -> bytes:
        """A process's stack as text. We ask twice, as only a second heading marks the end."""
        process.received.clear()
        for headings in (1, 2):
            linux.signal_main_thread(process.pid, SIGNAL)
            if not await self._has_sent(process, headings):
                break
        return b"".join(process.received.split(_HEADING)[1:2])

    async def _has_sent(self, process: _Process, headings: int) -> bool:
        return await self._state.until(
            lambda: process.received.count(_HEADING) >= headings, _ANSWER_SECONDS / headings
        )

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        process = _Process(peer_of(writer)[0])
        if not (local_rank := (await reader.readline()).strip()).isdigit() or not process.pid:
            return
        offered = self._processes.setdefault(int(local_rank), [])
        offered.append(process)
        try:
            while data := await reader.read(2**16):
                process.received += data
                del process.received[:-_MOST_BYTES]
                self._state.changed()
                if meshcoord_sigterm.UNCAUGHT_EXCEPTION in data:
                    self._emit(WorkerPrintedTraceback(int(local_rank)))
                for news in re.findall(b"|".join(_HANDLER_NEWS), data):
                    self._set_handler(int(local_rank), process, _HANDLER_NEWS[news])
            self._set_handler(int(local_rank), process, Handler.IDLE)
        finally:
            offered.remove(process)

    def _set_handler(self, local_rank: int, process: _Process, handler: Handler) -> None:
        if handler is not process.handler:
            process.handler = handler
            busiest = max(each.handler for each in self._processes[local_rank])
            self._emit(HandlerChanged(local_rank, busiest))


def _kernels_view(pid: int) -> tuple[str, str]:
    """The main thread's state, and the kernel function in which it sleeps."""
    state = channel = ""
    with contextlib.suppress(OSError, psutil.Error):
        state = psutil.Process(pid).status()
        with open(f"/proc/{pid}/wchan") as file:
            channel = file.read()
    return state, channel

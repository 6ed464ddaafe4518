"""The agent's end of the hooks in `site/`: it takes workers' stacks, and hears their news."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field

import psutil

from meshcoord_agent.core.effects import TakeStacks
from meshcoord_agent.core.events import (
    Event,
    FailedScriptExited,
    Handler,
    HandlerChanged,
    ScriptFailed,
    StacksTaken,
)
from meshcoord_agent.site import meshcoord_exit, meshcoord_sigterm, meshcoord_steps
from meshcoord_agent.site.meshcoord_stacks import SIGNAL, SOCKET_SUFFIX
from meshcoord_agent.template import linux
from meshcoord_agent.workers.server import peer_of, send_descriptor, unix_server
from meshcoord_agent.workers.stack_parsing import classify, read_frames
from meshcoord_common.condition import Condition
from meshcoord_protocol.failure import Activity, Frame
from meshcoord_protocol.worker import Raised

_ANSWER_SECONDS = 3.0
_HEADING = b"Stack (most recent call first):\n"
_MOST_BYTES = 2**20
_HANDLER_NEWS = {
    meshcoord_sigterm.HANDLER_BEGAN: Handler.RUNNING,
    meshcoord_sigterm.HANDLER_RETURNED: Handler.RETURNED,
    meshcoord_sigterm.EXITING: Handler.IDLE,
}
_NEWS = re.compile(b"|".join([*_HANDLER_NEWS, meshcoord_exit.FAILED, meshcoord_exit.CLEANED_UP]))


@dataclass(eq=False)
class _Process:
    pid: int
    received: bytearray = field(default_factory=bytearray)
    handler: Handler = Handler.IDLE
    has_failed: bool = False


class StackTaker:
    def __init__(self, emit: Callable[[Event], None], step_memory_fd: int) -> None:
        self._step_memory_fd = step_memory_fd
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
        if (greeting := await reader.readline()) == meshcoord_steps.REQUEST:
            send_descriptor(writer, b"\n", self._step_memory_fd)
        if not (local_rank := greeting.strip()).isdigit() or not process.pid:
            return
        offered = self._processes.setdefault(int(local_rank), [])
        offered.append(process)
        try:
            while data := await reader.read(2**16):
                _, has_failed, report = data.rpartition(meshcoord_exit.FAILED)
                if has_failed and b"\n" not in report:
                    data += await _rest_of_line(reader)
                process.received += data
                del process.received[:-_MOST_BYTES]
                self._state.changed()
                for news in _NEWS.finditer(data):
                    self._hear(int(local_rank), process, news[0], data[news.end() :])
            self._set_handler(int(local_rank), process, Handler.IDLE)
            if process.has_failed:
                self._emit(FailedScriptExited(int(local_rank), process.pid))
        finally:
            offered.remove(process)

    def _hear(self, local_rank: int, process: _Process, news: bytes, rest: bytes) -> None:
        if news == meshcoord_exit.FAILED:
            # The failure of a Python that the script has started is the script's to deal with.
            if not _descends_from(process.pid, self.pythons_of(local_rank)):
                process.has_failed = True
                self._set_handler(local_rank, process, Handler.CLEANING_UP)
                self._emit(_read_failure(local_rank, process.pid, rest))
        elif news == meshcoord_exit.CLEANED_UP:
            self._set_handler(local_rank, process, Handler.IDLE)
        elif not process.has_failed:
            self._set_handler(local_rank, process, _HANDLER_NEWS[news])

    def _set_handler(self, local_rank: int, process: _Process, handler: Handler) -> None:
        if handler is not process.handler:
            process.handler = handler
            busiest = max(each.handler for each in self._processes[local_rank])
            self._emit(HandlerChanged(local_rank, busiest))


async def _rest_of_line(reader: asyncio.StreamReader) -> bytes:
    """It may be longer than `readline` allows."""
    data = b""
    while b"\n" not in data and (more := await reader.read(2**16)):
        data += more
    return data


def _read_failure(local_rank: int, pid: int, report: bytes) -> ScriptFailed:
    try:
        has_peers, detail, code, is_exit, traceback = json.loads(report.partition(b"\n")[0])
    except ValueError:  # It was killed as it wrote.
        has_peers, detail, code, is_exit, traceback = False, "code 1", 1, True, ""
    raised = Raised(detail, code, is_exit, traceback.encode(errors="replace").decode(), True)
    return ScriptFailed(local_rank, raised, pid, has_peers)


def _descends_from(pid: int, others: Collection[int]) -> bool:
    try:
        return any(parent.pid in others for parent in psutil.Process(pid).parents())
    except psutil.Error:
        return True  # It has gone, so its exit will say all.


def _kernels_view(pid: int) -> tuple[str, str]:
    """The main thread's state, and the kernel function in which it sleeps."""
    state = channel = ""
    with contextlib.suppress(OSError, psutil.Error):
        state = psutil.Process(pid).status()
        with open(f"/proc/{pid}/wchan") as file:
            channel = file.read()
    return state, channel

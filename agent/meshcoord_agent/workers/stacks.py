"""The agent's end of the hooks in `site/`: it takes workers' stacks, and hears their news."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from meshcoord_agent.core.effects import TakeStacks
from meshcoord_agent.core.events import (
    Event,
    FailedScriptExited,
    Handler,
    HandlerChanged,
    ScriptEnded,
    ScriptFailed,
    StacksTaken,
    WorkerSample,
)
from meshcoord_agent.site import (
    meshcoord_exit,
    meshcoord_monitor,
    meshcoord_sigterm,
    meshcoord_steps,
)
from meshcoord_agent.site.meshcoord_stacks import SIGNAL, SOCKET_SUFFIX
from meshcoord_agent.template import linux
from meshcoord_agent.workers.disk import unless_disk_fails
from meshcoord_agent.workers.monitors import Monitors
from meshcoord_agent.workers.server import peer_of, send_descriptor, unix_server
from meshcoord_agent.workers.stack_parsing import classify, kernels_view, read_frames, with_sources
from meshcoord_common.condition import Condition
from meshcoord_common.reports.verdict_text import explain_stacks
from meshcoord_protocol.failure import Activity, Stack
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.text import one_line
from meshcoord_protocol.worker import Raised

# With a monitor's time to answer, this stays within the coordinator's patience.
_ANSWER_SECONDS = 1.5
_HEADING = b"Stack (most recent call first):\n"
_MOST_BYTES = 2**20
_HANDLER_NEWS = {
    meshcoord_sigterm.HANDLER_BEGAN: Handler.RUNNING,
    meshcoord_sigterm.HANDLER_RETURNED: Handler.RETURNED,
    meshcoord_sigterm.EXITING: Handler.IDLE,
}
_EXIT_NEWS = (meshcoord_exit.FAILED, meshcoord_exit.CLEANED_UP, meshcoord_exit.ENDED)
_NEWS = re.compile(b"|".join([*_HANDLER_NEWS, *_EXIT_NEWS]))


@dataclass(eq=False)
class _Process:
    pid: int
    received: bytearray = field(default_factory=bytearray)
    handler: Handler = Handler.IDLE
    has_failed: bool = False
    # Its script and exit handlers are through. Only a runtime's teardown can keep it.
    has_ended: bool = False


class StackTaker:
    def __init__(
        self,
        assignment: Assignment,
        emit: Callable[[Event], None],
        step_memory_fd: int,
        make_folder: Callable[[], Path],
    ) -> None:
        """`make_folder` gives the one in which to save stacks and dumps."""
        self._ranks = assignment.ranks
        self._monitors = Monitors(assignment, emit)
        self._make_folder = make_folder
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
            folder = await unless_disk_fails(self._make_folder) if order.order.save else None
            taken = await asyncio.gather(
                *(self._take(*each, folder) for each in order.pids.items())
            )
            samples = dict(zip(order.pids, taken, strict=True))
            if folder:
                await unless_disk_fails(lambda: _save(folder, self._ranks, samples))
        self._emit(StacksTaken(order.order, samples, one_line(str(folder or ""))))

    async def _take(self, local_rank: int, pid: int, save_in: Path | None) -> WorkerSample:
        # The worker's own pid may be a wrapper's, and not the script's.
        offered, script = self._processes.get(local_rank, []), self._monitors.pid_of(local_rank)
        process = min(offered, key=lambda each: each.pid != script, default=_Process(pid))
        if process.has_ended:
            return WorkerSample((), Activity.EXITED)
        # Before the signal, which wakes it.
        state, channel = kernels_view(process.pid)
        dump = b""
        if state not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            if sample := await self._monitors.sample(local_rank, save_in):
                return sample
            if offered:
                dump = await self._dump(process)
        frames = await with_sources(read_frames(dump.decode(errors="replace")))
        return WorkerSample(frames, classify(frames, state, channel))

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
        _, is_monitor, local_rank = greeting.strip().rpartition(meshcoord_monitor.GREETING.encode())
        if not local_rank.isdigit() or not process.pid:
            return
        if is_monitor:
            await self._monitors.serve(int(local_rank), process.pid, reader, writer)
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
        elif news == meshcoord_exit.ENDED:
            process.has_ended = True
            self._emit(ScriptEnded(local_rank, process.pid))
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
        has_peers, detail, code, is_exit, traceback, *kind = json.loads(report.partition(b"\n")[0])
    except ValueError:  # It was killed as it wrote.
        has_peers, detail, code, is_exit, traceback, kind = False, "code 1", 1, True, "", []
    raised = Raised(detail, code, is_exit, traceback.encode(errors="replace").decode(), True, *kind)
    return ScriptFailed(local_rank, raised, pid, has_peers)


def _descends_from(pid: int, others: Collection[int]) -> bool:
    try:
        return any(parent.pid in others for parent in psutil.Process(pid).parents())
    except psutil.Error:
        return True  # It has gone, so its exit will say all.


def _save(folder: Path, ranks: range, samples: Mapping[int, WorkerSample]) -> None:
    stacks = [Stack((ranks[key],), each.frames, each.activity) for key, each in samples.items()]
    # Hosts may share the folder.
    path = folder / f"stacks_rank_{ranks[0]}-{ranks[-1]}.txt"
    path.write_text(explain_stacks(stacks) + "\n", encoding="utf-8")

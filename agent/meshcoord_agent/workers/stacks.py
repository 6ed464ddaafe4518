"""Takes workers' stacks: from their monitors, or else by a signal to `faulthandler`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from meshcoord_agent.core.effects import TakeStacks
from meshcoord_agent.core.events import Event, StacksTaken, WorkerSample
from meshcoord_agent.processes import linux
from meshcoord_agent.workers.disk import unless_disk_fails
from meshcoord_agent.workers.hook_server import HookServer, Python
from meshcoord_agent.workers.monitors import Monitors
from meshcoord_agent.workers.stack_parsing import classify, kernels_view, read_frames, with_sources
from meshcoord_common import private_files
from meshcoord_common.condition import Condition
from meshcoord_common.reports.verdict_text import explain_stacks
from meshcoord_hooks.link import STACK_SIGNAL
from meshcoord_protocol.failure import Activity, Stack
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.text import one_line

# With a monitor's time to answer, this stays within the coordinator's patience.
_ANSWER_SECONDS = 1.5
_HEADING = b"Stack (most recent call first):\n"
_MOST_BYTES = 2**20


class StackTaker:
    def __init__(
        self,
        assignment: Assignment,
        emit: Callable[[Event], None],
        hooks: HookServer,
        make_folder: Callable[[], Path],
    ) -> None:
        """`make_folder` gives the one in which to save stacks and dumps."""
        self._ranks = assignment.ranks
        self.monitors = Monitors(assignment, emit)
        self._pythons = hooks.pythons
        hooks.servers |= {"stack": self._serve, "monitor": self.monitors.serve}
        self._make_folder = make_folder
        self._emit = emit
        # What faulthandler has written, by pid.
        self._written: dict[int, bytearray] = {}
        self._state = Condition()
        self._one_at_a_time = asyncio.Lock()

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
        pythons, script = self._pythons[local_rank], self.monitors.pid_of(local_rank)
        python = min(pythons, key=lambda each: each.pid != script, default=Python(pid))
        if python.has_ended:
            return WorkerSample((), Activity.EXITED)
        # Before the signal, which wakes it.
        state, channel = kernels_view(python.pid)
        dump = b""
        if state not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            if sample := await self.monitors.sample(local_rank, save_in):
                return sample
            if python.pid in self._written:
                dump = await self._dump(python.pid, self._written[python.pid])
        frames = await with_sources(read_frames(dump.decode(errors="replace")))
        return WorkerSample(frames, classify(frames, state, channel))

    async def _dump(self, pid: int, written: bytearray) -> bytes:
        """A process's stack as text. We ask twice, as only a second heading marks the end."""
        written.clear()
        for headings in (1, 2):
            linux.signal_main_thread(pid, STACK_SIGNAL)
            if not await self._has_written(written, headings):
                break
        return b"".join(written.split(_HEADING)[1:2])

    async def _has_written(self, written: bytearray, headings: int) -> bool:
        return await self._state.until(
            lambda: written.count(_HEADING) >= headings, _ANSWER_SECONDS / headings
        )

    async def _serve(
        self, local_rank: int, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        written = self._written[pid] = bytearray()
        try:
            while data := await reader.read(2**16):
                written += data
                del written[:-_MOST_BYTES]
                self._state.changed()
        finally:
            if self._written.get(pid) is written:  # After an exec, the pid has a new connection.
                del self._written[pid]


def _save(folder: Path, ranks: range, samples: Mapping[int, WorkerSample]) -> None:
    stacks = [Stack((ranks[key],), each.frames, each.activity) for key, each in samples.items()]
    # Hosts may share the folder.
    path = folder / f"stacks_rank_{ranks[0]}-{ranks[-1]}.txt"
    private_files.write(path, explain_stacks(stacks) + "\n")

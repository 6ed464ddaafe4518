"""The agent's end of the workers' monitor threads, which `meshcoord_hooks/monitor.py` starts."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from meshcoord_agent.core import events
from meshcoord_agent.workers.hook_server import Message, messages
from meshcoord_agent.workers.stack_parsing import (
    Signs,
    classify,
    frames_of,
    kernels_view,
    with_sources,
)
from meshcoord_common.condition import Condition
from meshcoord_hooks.link import frame
from meshcoord_protocol.errors import NotFound
from meshcoord_protocol.failure import Activity
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.stalls import Certainty, Operation, RankRange, SequenceState, Workload
from meshcoord_protocol.text import one_line

# Past this, the main thread holds the GIL, and only a signal can get its stack.
_ANSWER_SECONDS = 1.5


@dataclass(eq=False)
class _Monitor:
    pid: int
    writer: asyncio.StreamWriter
    # Its process has made torch's world, with the rank and size that the job gave it.
    is_in_world: bool = False
    # Its latest answer, and the number of that request.
    sample: Message = field(default_factory=dict)
    answered: int | None = None
    # By the trace's path, for each profile that has ended: what went wrong, if anything.
    profiles: dict[str, str] = field(default_factory=dict)


class Monitors:
    def __init__(self, assignment: Assignment, emit: Callable[[events.Event], None]) -> None:
        self._assignment = assignment
        self._emit = emit
        # By local rank, oldest first. Every Python of a worker's that has a framework has one.
        self._monitors: dict[int, list[_Monitor]] = {}
        # By process, the id of the monitor's thread.
        self.threads: dict[int, int] = {}
        self._numbers = itertools.count()
        self._state = Condition()

    def pid_of(self, local_rank: int) -> int | None:
        monitor = self._of_script(local_rank)
        return monitor.pid if monitor else None

    async def serve(
        self, local_rank: int, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        # Only a Python that imports a framework starts the thread.
        if not (first := await anext(heard := messages(reader), None)):
            return
        self.threads[pid] = first["thread"]
        monitor, monitors = _Monitor(pid, writer), self._monitors.setdefault(local_rank, [])
        monitors.append(monitor)
        try:
            async for message in heard:
                self._hear(local_rank, monitor, message)
        finally:
            if monitor is self._of_script(local_rank):
                self._emit(events.WorkerMoved(local_rank))
            monitors.remove(monitor)
            self._state.changed()
            if self.threads.get(pid) == first["thread"]:
                del self.threads[pid]

    async def sample(self, local_rank: int, save_in: Path | None) -> events.WorkerSample | None:
        """What the worker is doing, or None if no monitor can say."""
        if not (monitor := self._of_script(local_rank)):
            return None
        # Before the request, since the thread that answers makes a busy one wait for the GIL.
        view, number = kernels_view(monitor.pid), next(self._numbers)
        monitor.writer.write(frame(number=number, save_in=save_in and str(save_in)))
        if not await self._state.until(lambda: monitor.answered == number, _ANSWER_SECONDS):
            return None
        sample = monitor.sample
        frames = await with_sources(frames_of(sample["frames"]))
        recorded = sample.get("sequences") if monitor.is_in_world else None
        sequences = tuple(map(_read_sequence, recorded or ()))
        has_unfinished = any(each.unfinished for each in sequences) if sequences else None
        activity = classify(frames, *view, _signs(sample, has_unfinished))
        idle = sample["still" if activity is Activity.WAITING else "idle"]
        certain = Certainty(sample["is_quiet"], sample["is_held"], sample["is_blocked"])
        return events.WorkerSample(frames, activity, idle, sequences, certain)

    async def profile(self, local_rank: int, steps: int, path: Path) -> None:
        """Return once the worker has written a trace of its next steps."""
        if not (monitor := self._of_script(local_rank)):
            raise NotFound("its worker isn't running torch, or was started with --no-monitor")
        monitor.writer.write(frame(profile=str(path), steps=steps))
        living = self._monitors[local_rank]
        await self._state.until(lambda: str(path) in monitor.profiles or monitor not in living)
        if why := monitor.profiles.pop(str(path), "its worker has ended"):
            raise NotFound(why)

    def _of_script(self, local_rank: int) -> _Monitor | None:
        """The monitor of the script itself, and not of a wrapper or a helper."""
        monitors = self._monitors.get(local_rank, ())
        return min(monitors, key=lambda monitor: not monitor.is_in_world, default=None)

    def _hear(self, local_rank: int, monitor: _Monitor, message: Message) -> None:
        ours, is_scripts = self._assignment, monitor is self._of_script(local_rank)
        match message:
            case {"world": world}:
                monitor.is_in_world = world == (ours.ranks[local_rank], ours.world_size)
                self._emit(events.WorkerMoved(local_rank))
            case {"answers": number, "sample": sample}:
                monitor.answered, monitor.sample = number, sample
                self._state.changed()
            case {"profiled": path, "error": error}:
                monitor.profiles[path] = error
                self._state.changed()
            case {"still": sample} if is_scripts:
                view = kernels_view(monitor.pid)
                activity = classify(frames_of(sample["frames"]), *view, _signs(sample))
                is_waiting = activity is Activity.WAITING
                self._emit(events.WorkerStill(local_rank, sample["still"], is_waiting))
            case {"moved": _} if is_scripts:
                self._emit(events.WorkerMoved(local_rank))
            case {"workload": figures} if monitor.is_in_world:
                workload = Workload((), **figures | {"partners": tuple(figures["partners"])})
                self._emit(events.WorkloadChanged(local_rank, workload))


def _signs(sample: Message, has_unfinished: bool | None = None) -> Signs:
    is_still = sample["still"] > 0
    has_unfinished = False if sample["works_alone"] else has_unfinished
    return Signs(is_still, sample["is_waiting"], sample["device_is_behind"], has_unfinished)


def _read_sequence(state: Message) -> SequenceState:
    return SequenceState(
        ranks=(),
        key=one_line(state["key"]),
        members=RankRange.covering(set(state["members"])),
        group=one_line(state["group"]),
        issued=state["issued"],
        unfinished=state["unfinished"] and Operation(**state["unfinished"]),
    )

"""The agent's side of the step memory: it reads the workers' counters, and writes their order."""

from __future__ import annotations

import mmap
import os
import tempfile

from meshcoord_agent.core.events import StepCounter
from meshcoord_hooks import step_memory
from meshcoord_hooks.step_memory import StepMemory


class StepCounters:
    def __init__(self, workers: int) -> None:
        self.fd = _nameless_file()
        os.ftruncate(self.fd, step_memory.size_for(workers))
        self._memory = StepMemory(mmap.mmap(self.fd, 0))
        self._rows = [self._memory.worker(local_rank) for local_rank in range(workers)]

    def read(self) -> list[StepCounter]:
        return [
            StepCounter(
                calls=row[step_memory.CALLS],
                step=row[step_memory.STEP],
                is_stepping=bool(row[step_memory.STEPPING]),
                saw_stop=bool(row[step_memory.SAW_STOP]),
                handles_sigterm=bool(row[step_memory.HANDLES_SIGTERM]),
                is_leaving=bool(row[step_memory.LEAVING]),
                is_exiting=bool(row[step_memory.EXITING]),
                inferred=row[step_memory.INFERRED],
                first_step=row[step_memory.FIRST_STEP],
                is_irregular=bool(row[step_memory.IRREGULAR]),
            )
            for row in self._rows
        ]

    def written_by_last_step(self, local_rank: int) -> int:
        return self._rows[local_rank][step_memory.WRITTEN]

    def last_stack(self, local_rank: int) -> bytes:
        return step_memory.read_stack(self._rows[local_rank])

    def hold(self) -> None:
        self._memory.agent[step_memory.ORDER] = step_memory.HELD

    def release(self, stop_at: int) -> None:
        self._memory.agent[step_memory.ORDER] = stop_at

    def close(self) -> None:
        """Close the descriptor, which workers are given. The counters can still be read."""
        os.close(self.fd)


def _nameless_file() -> int:
    """A descriptor of shared memory. No file is left behind, however we end."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("meshcoord steps")
    # conda's Python is built for a C library that is too old to have it.
    with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        return os.dup(file.fileno())

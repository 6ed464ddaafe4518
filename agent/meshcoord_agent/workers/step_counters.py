"""The agent's side of the step memory: it reads the workers' counters, and writes their order."""

from __future__ import annotations

import os

from meshcoord_agent.core.events import StepCounter
from meshcoord_protocol.memory import step_memory
from meshcoord_protocol.memory.step_memory import StepMemory


class StepCounters:
    def __init__(self, workers: int) -> None:
        self.fd = StepMemory.allocate(workers)
        self._memory = StepMemory(self.fd)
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
            )
            for row in self._rows
        ]

    def hold(self) -> None:
        self._memory.agent[step_memory.ORDER] = step_memory.HELD

    def release(self, stop_at: int) -> None:
        self._memory.agent[step_memory.ORDER] = stop_at

    def close(self) -> None:
        """Close the descriptor, which workers are given. The counters can still be read."""
        os.close(self.fd)

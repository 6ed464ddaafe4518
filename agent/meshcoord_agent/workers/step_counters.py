"""The agent's side of the board: watch the workers' steps, and stop them all at one."""

from __future__ import annotations

import asyncio
import os
from collections import deque
from collections.abc import Iterable

from meshcoord_protocol import step_memory
from meshcoord_protocol.step_memory import StepMemory

_RATE_SAMPLES = 10


class Steps:
    def __init__(self, workers: int) -> None:
        self.fd = StepMemory.allocate(workers)
        # In seconds, between two steps of any one worker.
        self.longest_gap = 0.0
        self._board = StepMemory(self.fd)
        self._rows = [self._board.worker(local_rank) for local_rank in range(workers)]
        self._calls = [0] * workers
        self._quiet_for = [0.0] * workers
        self._clock = 0.0
        self._first_workers: deque[tuple[float, int]] = deque(maxlen=_RATE_SAMPLES)

    def calls(self, local_rank: int) -> int:
        return self._rows[local_rank][step_memory.CALLS]

    def has(self, local_rank: int, flag: int) -> bool:
        return bool(self._rows[local_rank][flag])

    def sample(self, seconds: float) -> None:
        """Time passes only through this, so none does while the whole host is suspended."""
        self._clock += seconds
        for local_rank, row in enumerate(self._rows):
            if (calls := row[step_memory.CALLS]) != self._calls[local_rank]:
                self.longest_gap = max(self.longest_gap, self._quiet_for[local_rank])
                self._calls[local_rank], self._quiet_for[local_rank] = calls, 0.0
                if local_rank == 0:
                    self._first_workers.append((self._clock, calls))
            elif row[step_memory.STEPPING]:
                self._quiet_for[local_rank] += seconds

    def forgive(self) -> None:
        self._quiet_for = [0.0] * len(self._rows)

    def any_stalled(self, among: Iterable[int], timeout: float) -> bool:
        return any(
            self.has(w, step_memory.STEPPING) and self._quiet_for[w] >= timeout for w in among
        )

    @property
    def pace(self) -> tuple[int, float] | None:
        """The first worker's latest step, and its steps a second."""
        if not self._first_workers:
            return None
        (began, first), (ended, last) = self._first_workers[0], self._first_workers[-1]
        return self._rows[0][step_memory.STEP], (last - first) / (
            ended - began
        ) if ended > began else 0.0

    @property
    def age(self) -> float:
        """Of that step, in seconds."""
        return self._clock - self._first_workers[-1][0]

    async def hold(self) -> int:
        """No worker returns from a later call of step() than the one that this returns."""
        self._board.agent[step_memory.ORDER] = step_memory.HELD
        # A worker writes its count and then reads the order. This pause stands in for the memory
        # fence between the two that Python doesn't have.
        await asyncio.sleep(0.002)
        return max(row[step_memory.CALLS] for row in self._rows)

    def release(self, stop_at: int) -> None:
        self._board.agent[step_memory.ORDER] = stop_at

    def close(self) -> None:
        os.close(self.fd)

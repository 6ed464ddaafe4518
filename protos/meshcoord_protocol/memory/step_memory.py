"""The shared memory through which a host's workers tell their agent of their steps.

It is an array of 64-bit words: a row for the agent, then one for each worker. Each word has one
writer, so no lock is needed, and a row fills a cache line, so no worker slows another.
"""

from __future__ import annotations

import mmap
import os
import tempfile

_ROW = 8

# The agent's one word is 0, HELD, or the call of step() in which to stop.
ORDER = 0
HELD = -1

# A worker's words: how often it has called step(), and the step that it last named.
CALLS, STEP = 0, 1
# And its flags. Its session is open, and has made a step.
STEPPING = 2
# It has read should_stop as true.
SAW_STOP = 3
# It has a SIGTERM handler of its own.
HANDLES_SIGTERM = 4
# It is about to exit by itself, for a restart.
LEAVING = 5
# Its script has come to its end and its threads are joined. Only exit handlers are left.
EXITING = 6
# The steps that our hook has seen its optimizers make, whether or not it calls step().
INFERRED = 7


class StepMemory:
    def __init__(self, fd: int) -> None:
        self._words = memoryview(mmap.mmap(fd, 0)).cast("q")
        self.agent = self._words[:_ROW]

    @staticmethod
    def allocate(workers: int) -> int:
        """A descriptor for a new step memory. No file is left behind, however we end."""
        if hasattr(os, "memfd_create"):
            fd = os.memfd_create("meshcoord steps")
        else:  # conda's Python is built for a C library that is too old to have it.
            with tempfile.TemporaryFile(
                dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None
            ) as file:
                fd = os.dup(file.fileno())
        os.ftruncate(fd, 8 * _ROW * (1 + workers))
        return fd

    def worker(self, local_rank: int) -> memoryview:
        return self._words[_ROW * (1 + local_rank) :][:_ROW]

"""The shared memory through which a host's workers tell their agent of their steps.

It is an array of 64-bit words: a row for the agent, then one for each worker. Each word has one
writer, so no lock is needed, and a row fills whole cache lines, so no worker slows another.
"""

from __future__ import annotations

import _socket
import os
import sys

from meshcoord_hooks import link
from meshcoord_hooks.hints import Any

_ROW = 1024

# The agent's one word is 0, HELD, or the call of step() in which to stop.
ORDER = 0
HELD = -1

# A worker's words: how often it has called step(), and the step that it last named. Until it has,
# STEP is what to add to INFERRED, after a restore.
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
# The bytes that its thread had written to disks by its latest step. A save comes after those.
WRITTEN = 8
# The step that it named first.
FIRST_STEP = 9
# It has left a step unnamed, or its numbers have jumped.
IRREGULAR = 10
# The rest of the row is text, up to a zero byte: its stack at its latest collective under Gloo.
_STACK = 16


def size_for(workers: int) -> int:
    return 8 * _ROW * (1 + workers)


def note_written(row: memoryview) -> None:
    resource = sys.modules.get("resource") or __import__("resource")
    if hasattr(resource, "getrusage"):  # It may be a module of the script's.
        row[WRITTEN] = 512 * resource.getrusage(resource.RUSAGE_THREAD).ru_oublock


def note_stack(row: memoryview, text: str) -> None:
    room = row[_STACK:].cast("B")
    data = text.encode(errors="replace")[: len(room) - 1] + b"\0"
    room[: len(data)] = data


def read_stack(row: memoryview) -> bytes:
    return row[_STACK:].tobytes().partition(b"\0")[0]


class StepMemory:
    def __init__(self, memory: Any) -> None:
        self._words = memoryview(memory).cast("q")
        self.agent = self._words[:_ROW]

    @classmethod
    def fetch(cls, agent: tuple[str, int], timeout: float | None = None) -> StepMemory:
        import mmap

        connection = link.dial(agent, "steps", timeout)
        try:
            _, descriptors, *_ = connection.recvmsg(1, _socket.CMSG_LEN(4))
        finally:
            connection.close()
        if not descriptors:
            raise ConnectionResetError("it closed the connection")
        fd = int.from_bytes(descriptors[0][2], sys.byteorder)
        try:
            return cls(mmap.mmap(fd, 0))
        finally:
            os.close(fd)

    def worker(self, local_rank: int) -> memoryview:
        return self._words[_ROW * (1 + local_rank) :][:_ROW]

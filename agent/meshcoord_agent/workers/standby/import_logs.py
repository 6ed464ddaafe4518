"""The agent's end of the logs in which one generation's workers record their imports."""

from __future__ import annotations

import contextlib
import json
import os
import time

from meshcoord_agent.template import linux
from meshcoord_agent.template.import_log import ImportRecord


class ImportLogs:
    def __init__(self, workers: int) -> None:
        # Each worker gets its own, by local rank.
        self.fds = [linux.memory_file() for _ in range(workers)]
        self.records: list[list[ImportRecord]] = [[] for _ in range(workers)]
        self._offsets = [0] * workers
        self._last_line = time.monotonic()

    @property
    def quiet_seconds(self) -> float:
        """How long it is since any worker was seen to import."""
        return time.monotonic() - self._last_line

    def read(self) -> None:
        for local_rank, fd in enumerate(self.fds):
            offset = self._offsets[local_rank]
            *lines, _ = os.pread(fd, max(os.fstat(fd).st_size - offset, 0), offset).split(b"\n")
            for line in lines:
                self._offsets[local_rank] += len(line) + 1
                self._last_line = time.monotonic()
                with contextlib.suppress(ValueError):
                    if record := json.loads(line):
                        self.records[local_rank].append(record)

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.pop())

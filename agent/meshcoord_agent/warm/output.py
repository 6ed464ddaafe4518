"""What an opening prints, which is held until there is a worker to print it."""

from __future__ import annotations

import contextlib
import os
import sys

from meshcoord_agent.processes import linux


class HeldOutput:
    def __init__(self) -> None:
        self._streams = {1: sys.stdout, 2: sys.stderr}
        self._held = {1: b"", 2: b""}
        self._usual: dict[int, int] = {}

    def hold(self) -> None:
        for fd, stream in self._streams.items():
            vars(stream)["isatty"] = os.isatty(fd).__bool__  # Libraries choose colours by it.
            self._usual[fd], file = os.dup(fd), linux.memory_file()
            os.dup2(file, fd)
            os.close(file)

    def stop_holding(self) -> None:
        while self._usual:
            fd, usual = self._usual.popitem()
            vars(self._streams[fd]).pop("isatty", None)
            with contextlib.suppress(OSError):
                self._held[fd] += os.pread(fd, os.fstat(fd).st_size, 0)
            os.dup2(usual, fd)
            os.close(usual)

    def release(self) -> None:
        for fd, data in self._held.items():
            while data:
                data = data[os.write(fd, data) :]

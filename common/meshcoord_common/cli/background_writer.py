"""Output whose reader may stall, as a pager, a paused terminal or a log collector can."""

from __future__ import annotations

import os
import select
import threading
import time
from collections import deque

_MOST_UNWRITTEN_BYTES = 2**20


class BackgroundWriter:
    """A thread that writes to one file, so that a stalled reader holds up only those who wait."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._state = threading.Condition()
        self._unwritten: deque[bytes] = deque()
        self._unwritten_bytes = 0
        self._progressed_at = 0.0
        self._patience: float | None = None
        threading.Thread(target=self._run, daemon=True).start()

    def write(self, data: bytes) -> bool:
        """Queue the data without waiting. False if it is dropped, as the reader is far behind."""
        with self._state:
            if self._unwritten_bytes > _MOST_UNWRITTEN_BYTES:
                return False
            if not self._unwritten:
                self._progressed_at = time.monotonic()
            self._unwritten.append(data)
            self._unwritten_bytes += len(data)
            self._state.notify_all()
        return True

    def flush(self) -> bool:
        """Wait until all has been written. False if our patience ran out first."""
        with self._state:
            while self._unwritten:
                if self._patience is None:
                    self._state.wait()
                elif (left := self._progressed_at + self._patience - time.monotonic()) > 0:
                    self._state.wait(left)
                else:
                    return False
        return True

    def limit_patience(self, seconds: float) -> None:
        """From now on, wait for no write that has taken this long."""
        with self._state:
            self._patience = seconds
            self._state.notify_all()

    def _run(self) -> None:
        while True:
            with self._state:
                self._state.wait_for(lambda: self._unwritten)
            self._write_all(memoryview(self._unwritten[0]))
            with self._state:
                self._unwritten_bytes -= len(self._unwritten.popleft())
                self._progressed_at = time.monotonic()
                self._state.notify_all()

    def _write_all(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._fd, data) :]
            except BlockingIOError:
                select.select([], [self._fd], [])
            except OSError:  # The reader has gone, or the disk is full. Training matters more.
                return

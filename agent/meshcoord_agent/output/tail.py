"""The end of what one worker has printed, on both its streams."""

from __future__ import annotations

import threading

from meshcoord_protocol.limits import MAX_LOG_BYTES


class Tail:
    """The console's threads add to it, and the event loop reads it."""

    def __init__(self) -> None:
        # Of all that has been added.
        self.size = 0
        self._kept = bytearray()
        self._lock = threading.Lock()

    def add(self, data: bytes) -> None:
        with self._lock:
            self.size += len(data)
            self._kept += data
            del self._kept[:-MAX_LOG_BYTES]

    def read(self, offset: int, most: int) -> tuple[int, bytes]:
        """The first kept bytes from that offset on, and where they start."""
        with self._lock:
            first = self.size - len(self._kept)
            start = max(first, offset)
            return start, bytes(self._kept[start - first : start - first + most])

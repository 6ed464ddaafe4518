"""Whether bytes are on their way to or from this process, by the kernel's counts."""

from __future__ import annotations

import os
import sys

_TCP, _TCP_INFO, _TCP_INFO_BYTES = 6, 11, 136
# Of struct tcp_info: the tries to send again, the bytes that peers have taken, and those received.
_COUNTS = "2xB117xQQ"
# In a second. Less is chatter, such as NCCL's watchdog asking the TCPStore for news.
_LEAST_BYTES = 1024


class Traffic:
    def __init__(self) -> None:
        self._totals: dict[str, int] = {}

    def forget(self) -> None:
        self._totals = {}

    def has_moved(self) -> bool:
        """Call it once a second. A connection that is sending again counts as moving."""
        ctypes, struct = sys.modules["ctypes"], sys.modules["struct"]  # torch has imported them.
        # Python's own sockets would have to take the descriptor over.
        ask, info = ctypes.CDLL(None).getsockopt, ctypes.create_string_buffer(_TCP_INFO_BYTES)
        earlier, self._totals, is_retrying = self._totals, {}, False
        for fd in os.listdir("/proc/self/fd"):
            if ask(int(fd), _TCP, _TCP_INFO, info, ctypes.byref(ctypes.c_int(len(info)))) == 0:
                retries, sent, received = struct.unpack(_COUNTS, info)
                self._totals[fd], is_retrying = sent + received, is_retrying or retries > 0
        moved = sum(abs(total - earlier.get(fd, total)) for fd, total in self._totals.items())
        return is_retrying or moved >= _LEAST_BYTES

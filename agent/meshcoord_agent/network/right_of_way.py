"""Holding bulk transfers back while other connections wait for the same link.

Most links serve flows alike, so a copy's many flows would take nearly all from a collective's few.
The kernel's table of TCP sockets shows who has bytes waiting. RDMA isn't in it.
"""

from __future__ import annotations

import contextlib
import threading
import time
from pathlib import Path

_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
# Fewer are a message, and no transfer.
_LEAST_BYTES = 2**15
# Looking takes at most a tenth of one core.
_LEAST_TICK_SECONDS, _TICKS_A_LOOK = 0.005, 10
# So a link that is always busy leaves bulk a ninth of the time.
_LONGEST_WAIT_SECONDS, _TURN_SECONDS = 2.0, 0.25


class RightOfWay:
    def __init__(self) -> None:
        # The inodes of the sockets that give way.
        self.bulk: set[int] = set()
        self._lock = threading.Lock()
        self._free_until = 0.0
        self._queues: dict[int, int] = {}

    def wait(self) -> None:
        """Call it from a sending thread, every few milliseconds."""
        with self._lock:
            if (began := time.monotonic()) < self._free_until:
                return
            while (now := time.monotonic()) < began + _LONGEST_WAIT_SECONDS:
                cpu_seconds, is_busy = time.thread_time(), self._others_are_sending()
                tick = max(_LEAST_TICK_SECONDS, _TICKS_A_LOOK * (time.thread_time() - cpu_seconds))
                if not is_busy:
                    self._free_until = now + tick
                    return
                time.sleep(tick)
            self._free_until = now + _TURN_SECONDS

    def _others_are_sending(self) -> bool:
        ours, waiting = set(), []
        for _, local, remote, _, queues, _, _, _, _, inode, *_ in _sockets():
            # An IPv4 address may be the end of an IPv6 one.
            here, there = (address.partition(":")[0][-8:] for address in (local, remote))
            if int(inode) in self.bulk:
                ours.add(here)
            elif here != there and (size := int(queues.partition(":")[0], 16)) >= _LEAST_BYTES:
                waiting.append((here, int(inode), size))
        earlier = self._queues
        self._queues = {inode: size for here, inode, size in waiting if here in ours}
        # One that stands still waits for its receiver, and not for the link.
        return any(size != earlier.get(inode) for inode, size in self._queues.items())


def _sockets() -> list[list[str]]:
    lines = []
    for table in _TABLES:
        with contextlib.suppress(FileNotFoundError):
            lines += table.read_text().splitlines()[1:]
    return list(map(str.split, lines))

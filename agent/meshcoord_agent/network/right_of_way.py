"""Holding bulk transfers back while other connections wait for the same link.

Most links serve flows alike, so a copy's many flows would take nearly all from a collective's few.
The kernel's table of TCP sockets shows who has bytes waiting. RDMA isn't in it.
"""

from __future__ import annotations

import threading
import time

from meshcoord_agent.network.tcp_sockets import tcp_sockets

# Fewer are a message, and no transfer.
_LEAST_BYTES = 2**15
# Looking takes at most a tenth of one core.
_LEAST_TICK_SECONDS, _TICKS_A_LOOK = 0.005, 10
# A collective is many transfers with short gaps. One that stands still waits for its receiver.
_GAP_SECONDS, _STILL_SECONDS = 0.03, 1.0
# So a link that is always busy leaves bulk a ninth of the time.
_LONGEST_WAIT_SECONDS, _TURN_SECONDS = 2.0, 0.25


class RightOfWay:
    def __init__(self) -> None:
        # The inodes of the sockets that give way.
        self.bulk: set[int] = set()
        self._lock = threading.Lock()
        self._free_until = 0.0
        self._busy_until = 0.0
        # For each other socket that has bytes waiting: those that it has moved, and since when.
        self._moved: dict[int, tuple[int, float]] = {}

    def wait(self) -> None:
        """Call it from a sending thread, every few milliseconds."""
        with self._lock:
            if (began := time.monotonic()) < self._free_until:
                return
            while (now := time.monotonic()) < began + _LONGEST_WAIT_SECONDS:
                cpu_seconds = time.thread_time()
                if self._others_are_sending(now):
                    self._busy_until = now + _GAP_SECONDS
                tick = max(_LEAST_TICK_SECONDS, _TICKS_A_LOOK * (time.thread_time() - cpu_seconds))
                if now >= self._busy_until:
                    self._free_until = now + tick
                    return
                time.sleep(tick)
            self._free_until = now + _TURN_SECONDS

    def _others_are_sending(self, now: float) -> bool:
        try:
            sockets = tcp_sockets()
        except OSError:
            return False
        ours = {each.here for each in sockets if each.inode in self.bulk}
        others = (each for each in sockets if each.inode not in self.bulk and each.here in ours)
        earlier, self._moved = self._moved, {}
        for each in others:
            if each.here != each.there and each.waiting >= _LEAST_BYTES:
                moved, since = earlier.get(each.inode, (-1, now))
                self._moved[each.inode] = each.moved, since if moved == each.moved else now
        return any(now < since + _STILL_SECONDS for _, since in self._moved.values())

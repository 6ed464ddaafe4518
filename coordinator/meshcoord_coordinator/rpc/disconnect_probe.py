"""Who ended a connection: the peer, or we, because it had gone silent.

gRPC shows both as the end of a stream. But the kernel keeps a socket that we closed first for a
while, in FIN_WAIT, and lists it.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
from pathlib import Path

_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_SETTLE_SECONDS = 0.002


class DisconnectProbe:
    def __init__(self, port: int) -> None:
        self._closed_by_us = re.compile(rf":{port:04X} [0-9A-F]+:([0-9A-F]{{4}}) 0[45] ")
        self._next_reading: asyncio.Task[set[int]] | None = None

    async def was_silent(self, peer: str) -> bool:
        """For a stream that has just ended. `peer` is as gRPC gives it: ipv4:ADDRESS:PORT."""
        # Reading takes milliseconds, so streams that end together share one.
        self._next_reading = self._next_reading or asyncio.create_task(self._read_soon())
        port = peer.rpartition(":")[2]
        return port.isdecimal() and int(port) in await asyncio.shield(self._next_reading)

    async def _read_soon(self) -> set[int]:
        await asyncio.sleep(_SETTLE_SECONDS)
        self._next_reading = None
        return await asyncio.to_thread(self._read)

    def _read(self) -> set[int]:
        ports: set[int] = set()
        for table in _TABLES:
            with contextlib.suppress(OSError):
                ports.update(int(p, 16) for p in self._closed_by_us.findall(table.read_text()))
        return ports

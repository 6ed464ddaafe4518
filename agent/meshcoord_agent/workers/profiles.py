"""Has workers profiled, and keeps their traces for the coordinator to fetch."""

from __future__ import annotations

import asyncio
import gzip
import tempfile
from dataclasses import replace
from pathlib import Path

from meshcoord_agent.workers.monitors import Monitors
from meshcoord_common.background import BackgroundTasks
from meshcoord_protocol.agent import LogChunk, ReadLog
from meshcoord_protocol.errors import Error
from meshcoord_protocol.limits import LOG_CHUNK_BYTES
from meshcoord_protocol.text import one_line

# The operator may have given up.
_KEPT_SECONDS = 600


class Profiles:
    def __init__(self, ranks: range, monitors: Monitors, tasks: BackgroundTasks) -> None:
        self._ranks, self._monitors, self._tasks = ranks, monitors, tasks
        # By id, until fetched: a trace, why there is none, or None while it is being made.
        self._results: dict[str, bytes | str | None] = {}

    def read(self, order: ReadLog) -> LogChunk:
        """The first reading starts the profile."""
        assert order.profile
        name, chunk = order.profile.id, LogChunk(order.number, order.generation, order.rank, size=0)
        if name not in self._results and not order.offset and order.rank in self._ranks:
            self._results[name] = None
            self._tasks.start(self._make(name, order.rank, order.profile.steps))
        result = self._results.get(name, "its agent no longer has the trace")
        if result is None:
            return chunk
        if isinstance(result, str) or order.offset + LOG_CHUNK_BYTES >= len(result):
            self._results.pop(name, None)
        if isinstance(result, str):
            return replace(chunk, error=one_line(result))
        data = result[order.offset : order.offset + LOG_CHUNK_BYTES]
        return replace(chunk, start=order.offset, data=data, size=len(result), is_closed=True)

    async def _make(self, name: str, rank: int, steps: int) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="meshcoord-profile-") as folder:
                path = Path(folder, "trace.json")
                await self._monitors.profile(self._ranks.index(rank), steps, path)
                trace = await asyncio.to_thread(lambda: gzip.compress(path.read_bytes(), 1))
            self._results[name] = trace
        except (Error, OSError) as error:
            self._results[name] = str(error)
        await asyncio.sleep(_KEPT_SECONDS)
        self._results.pop(name, None)

"""The output of this host's latest workers, which the coordinator gets only by asking."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from meshcoord_agent.output.console import Streams
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol.agent import LogChunk, ReadLog
from meshcoord_protocol.limits import LOG_CHUNK_BYTES, MAX_LOG_BYTES

_MOST_GENERATIONS = 4
# The console may be stuck behind its reader.
_DRAIN_SECONDS = 0.5
# A log that was asked for this lately is being followed.
_FOLLOWED_SECONDS = 5.0


@dataclass
class _Log:
    streams: Streams
    file: str
    is_closed: bool = False


class RankLogs:
    def __init__(self, send: Callable[[LogChunk], None]) -> None:
        self._send = send
        # By generation and rank.
        self._logs: dict[tuple[int, int], _Log] = {}
        # For each rank that is followed: when it was last asked for, and in which generation.
        self._followed: dict[int, tuple[float, int]] = {}
        self._tasks = BackgroundTasks(log_crash)

    def keep(self, generation: int, rank: int, streams: Streams, file: str) -> None:
        self._logs[generation, rank] = _Log(streams, file)
        latest = sorted({number for number, _ in self._logs})[-_MOST_GENERATIONS:]
        self._logs = {key: log for key, log in self._logs.items() if key[0] in latest}

    def on_generation_closed(self) -> None:
        for log in self._logs.values():
            log.is_closed = True

    def on_order(self, order: ReadLog) -> None:
        if not order.last:
            self._followed[order.rank] = time.monotonic(), order.generation
        self._tasks.start(self._answer(order, order.last or LOG_CHUNK_BYTES))

    async def close(self) -> None:
        """Answer what has been asked, and what followers would ask next."""
        self.on_generation_closed()
        for generation, rank in self._logs:
            asked_at, since = self._followed.get(rank, (-_FOLLOWED_SECONDS, 0))
            if time.monotonic() - asked_at < _FOLLOWED_SECONDS and generation >= since:
                self._tasks.start(self._answer(ReadLog(0, generation, rank), MAX_LOG_BYTES))
        await self._tasks.wait()

    async def _answer(self, order: ReadLog, most: int) -> None:
        whose = order.generation, order.rank
        if not (log := self._logs.get(whose)):
            self._send(LogChunk(order.number, *whose))
            return
        is_closed, tail = log.is_closed, log.streams.log
        if is_closed:  # Its last lines may still be in the pipe.
            drained = map(asyncio.wrap_future, log.streams.output_tail())
            await asyncio.wait(list(drained), timeout=_DRAIN_SECONDS)
        start, data = tail.read(tail.size - order.last if order.last else order.offset, most)
        self._send(LogChunk(order.number, *whose, start, data, tail.size, is_closed, log.file))

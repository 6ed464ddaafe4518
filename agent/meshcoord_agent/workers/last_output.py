"""The evidence of how a worker failed: its last output, its error file and the kernel's kills."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from meshcoord_agent.core.effects import CollectOutput
from meshcoord_agent.core.events import OutputCollected
from meshcoord_agent.output.console import Streams
from meshcoord_agent.output.log_files import read_error_file
from meshcoord_agent.processes.oom import OomKills

# The console may be stuck behind its reader, and the error file on a slow disk.
_MOST_SECONDS = 1.0
_OOM_POLL_SECONDS = 1.0


class LastOutput:
    def __init__(
        self, emit: Callable[[OutputCollected], None], last_stack: Callable[[int], bytes]
    ) -> None:
        self._emit, self._last_stack = emit, last_stack
        self._sources: dict[int, tuple[Streams, Path | None]] = {}
        self._oom_kills = OomKills()

    def follow(self, local_rank: int, streams: Streams, error_file: Path | None) -> None:
        self._sources[local_rank] = streams, error_file

    async def watch_oom_kills(self) -> NoReturn:
        """Date the kernel's kills, of which it keeps only a count."""
        while True:
            await asyncio.sleep(_OOM_POLL_SECONDS)
            self._oom_kills.lately()

    async def collect(self, order: CollectOutput) -> None:
        streams, error_file = self._sources[order.local_rank]
        tails = [asyncio.wrap_future(tail) for tail in streams.output_tail()]
        recorded = asyncio.get_running_loop().run_in_executor(None, read_error_file, error_file)
        sources: list[asyncio.Future[Any]] = [*tails, recorded]
        await asyncio.wait(sources, timeout=_MOST_SECONDS)
        *stdout, stderr = (tail.result() if tail.done() else b"" for tail in tails)
        self._emit(
            OutputCollected(
                order.local_rank,
                order.status,
                stdout=b"".join(stdout),
                stderr=stderr,
                recorded=recorded.result() if recorded.done() else None,
                saw_oom_kill=self._oom_kills.lately(),
                stack=self._last_stack(order.local_rank),
            )
        )

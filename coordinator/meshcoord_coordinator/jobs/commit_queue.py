"""Commit, then announce: nothing is told to anyone before the store has it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

from meshcoord_coordinator.jobs.metrics_hooks import MetricsHooks
from meshcoord_coordinator.stores.interface import FencingToken, Store, Writes
from meshcoord_protocol.errors import Unavailable

_RETRY_SECONDS = 0.5
_GATHER_SECONDS = 0.1


class CommitQueue:
    """Whatever is submitted during one commit goes into the next, so a burst costs few fsyncs."""

    def __init__(
        self,
        store: Store,
        fencing_token: FencingToken,
        on_trouble: Callable[[], None],
        hooks: MetricsHooks,
    ) -> None:
        self._hooks = hooks
        self.trouble = ""
        self._store = store
        self._fencing_token = fencing_token
        self._on_trouble = on_trouble
        self._writes: dict[str, bytes | None] = {}
        self._announcements: list[Callable[[], object]] = []
        self._work = asyncio.Event()

    def submit(
        self, writes: Writes, then: Callable[[], object] = lambda: None, can_wait: bool = False
    ) -> None:
        if not can_wait:
            self._work.set()
        elif not self._announcements:
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._work.set)
        self._writes.update(writes)
        self._announcements.append(then)

    async def caught_up(self, timeout: float) -> None:
        """Wait until all that was submitted has been committed, or until the timeout."""
        done = asyncio.get_running_loop().create_future()
        self.submit({}, lambda: done.set_result(None))
        await asyncio.wait([done], timeout=timeout)

    async def run(self) -> NoReturn:
        """Commit changes for ever. Raises LeadershipLost if another coordinator takes over."""
        while True:
            await self._work.wait()
            self._work.clear()
            writes, self._writes = self._writes, {}
            announcements, self._announcements = self._announcements, []
            if writes:
                began = time.monotonic()
                await self._commit(writes)
                self._hooks.committed(time.monotonic() - began)
            for announce in announcements:
                announce()

    async def _commit(self, writes: Writes) -> None:
        while True:
            try:
                await self._store.commit(writes, self._fencing_token)
            except Unavailable as error:
                self._set_trouble(self.trouble or str(error))
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._set_trouble("")
                return

    def _set_trouble(self, trouble: str) -> None:
        if trouble != self.trouble:
            self.trouble = trouble
            self._on_trouble()

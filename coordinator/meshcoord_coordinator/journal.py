"""Commit, then announce: nothing is told to anyone before the store has it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import NoReturn

from meshcoord_coordinator.stores.interface import Store, Writes
from meshcoord_protocol.errors import Unavailable

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


class Journal:
    """Whatever is submitted during one commit goes into the next, so a burst costs few fsyncs."""

    def __init__(self, store: Store) -> None:
        self.trouble = ""
        self._store = store
        self._writes: dict[str, bytes | None] = {}
        self._announcements: list[Callable[[], object]] = []
        self._work = asyncio.Event()

    def submit(self, writes: Writes, then: Callable[[], object] = lambda: None) -> None:
        self._writes.update(writes)
        self._announcements.append(then)
        self._work.set()

    async def caught_up(self, timeout: float) -> None:
        """Wait until all that was submitted has been committed, or until the timeout."""
        done = asyncio.get_running_loop().create_future()
        self.submit({}, lambda: done.set_result(None))
        await asyncio.wait([done], timeout=timeout)

    async def run(self) -> NoReturn:
        while True:
            await self._work.wait()
            self._work.clear()
            writes, self._writes = self._writes, {}
            announcements, self._announcements = self._announcements, []
            if writes:
                await self._commit(writes)
            for announce in announcements:
                announce()

    async def _commit(self, writes: Writes) -> None:
        while True:
            try:
                await self._store.commit(writes)
            except Unavailable as error:
                if not self.trouble:
                    log.error("%s. Workers go on, but nothing new is decided until we can.", error)
                self.trouble = str(error)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                if self.trouble:
                    log.warning("%s can be written again", self._store)
                self.trouble = ""
                return

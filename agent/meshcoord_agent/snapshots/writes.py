"""Giving workers their buffers, and checksumming what they have written."""

from __future__ import annotations

import asyncio
import contextlib
import time

from meshcoord_agent.core.snapshots.machine import SnapshotCore
from meshcoord_agent.snapshots.buffers import Buffer
from meshcoord_agent.snapshots.checksums import checksum
from meshcoord_agent.snapshots.parts import Part, PartDropped
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_common.condition import Condition
from meshcoord_protocol.snapshots import PartId, Reserve, Share, Shared, Skip, Turn, starts_of

_WRITER_SECONDS = 0.1
_RETAIN_SECONDS = 2.0


class Writes:
    def __init__(self, store: PartStore, core: SnapshotCore[Part]) -> None:
        self._store = store
        self._core = core
        self._beginning = asyncio.Lock()
        # What each local rank is writing: the part, and the request for it.
        self._writing: dict[int, tuple[Part, Reserve]] = {}
        # The latest part that was left out while its workers could wait. They may ask again.
        self._put_off: PartId | None = None
        self._offers = Condition()
        self._checksums = BackgroundTasks(log_crash)
        self._unfinished_checksums = 0

    async def share(self, local_rank: int, share: Share) -> Shared:
        taking = self._core.taking
        if not (part := await self._part_for(local_rank, share)):
            return Shared((local_rank,) * len(share.keys))
        sharing = taking.sharing(part)
        sharing.offer(local_rank, share)
        self._offers.changed()
        if taking.are_others_near(local_rank):
            await self._offers.until(
                lambda: not sharing.awaits_writers(local_rank), _WRITER_SECONDS
            )
        return sharing.answer(local_rank)

    async def reserve(self, local_rank: int, reserve: Reserve) -> Buffer | None:
        self._writing.pop(local_rank, None)
        part, size = await self._part_for(local_rank, reserve), starts_of(reserve.sizes)[-1]
        if part and (buffer := await self._store.provide(part, local_rank, size)):
            self._writing[local_rank] = part, reserve
            return buffer
        return None

    def commit(self, local_rank: int, turn: Turn) -> None:
        part, reserve = self._writing.pop(local_rank, (None, None))
        # A request for which the worker didn't wait may have been answered after a later one.
        if not part or not reserve or reserve.turn != turn:
            return
        if part.is_dropped or part.attempt != self._store.ledger.attempt:
            return
        size = starts_of(reserve.sizes)[-1]
        if not self._core.taking.commit(part, local_rank, size, time.monotonic()):
            self._store.drop(part)
        self._store.state.changed()
        self._unfinished_checksums += 1
        self._checksums.start(self._checksum(part, local_rank, reserve.sizes))

    async def skip(self, local_rank: int, skip: Skip) -> None:
        """The worker waits until the other hosts have been told to retain what they have.

        Their next collective waits for it in turn, so they can't take enough snapshots meanwhile
        to lose the last good one.
        """
        core = self._core
        self._writing.pop(local_rank, None)
        is_news = core.on_skip(local_rank, skip)
        self._store.state.changed()
        if is_news and core.assignment.hosts > 1 and self._store.ledger.parts:
            await self._store.state.until(lambda: core.order and core.order.retain, _RETAIN_SECONDS)

    async def settle(self) -> None:
        """Wait until all that has been written is whole."""
        await self._store.state.until(lambda: not self._unfinished_checksums)

    async def _part_for(self, local_rank: int, request: Share | Reserve) -> Part | None:
        """None if this snapshot can't come to be whole."""
        taking, ranks = self._core.taking, len(self._core.assignment.ranks)
        async with self._beginning:
            key, is_first = taking.enter(local_rank, request.step, request.turn)
            if is_first or key == self._put_off:
                is_short = await self._store.lacks_room_for_own()
                if self._core.leaves_out(key, request.can_wait, is_short, time.monotonic()):
                    self._put_off = key if request.can_wait else None
                else:
                    self._put_off = None
                    self._store.add_own(key, ranks, is_short)
                self._store.state.changed()
        return self._store.ledger.parts.get(key)

    async def _checksum(self, part: Part, local_rank: int, sizes: tuple[int, ...]) -> None:
        try:
            with contextlib.suppress(PartDropped):
                part.blocks[local_rank] = await checksum(part, local_rank, sizes)
            self._core.on_checksummed(part)
            self._store.drop(*self._store.ledger.outlived())
        finally:
            self._unfinished_checksums -= 1
            self._store.state.changed()

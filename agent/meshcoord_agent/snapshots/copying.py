"""Sending this host's parts to the peers that the coordinator has named. No worker waits for it."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from statistics import median
from typing import NoReturn

from meshcoord_agent.snapshots.connection import (
    BROKEN,
    SILENCE_SECONDS,
    Connection,
    connect,
    why_broken,
)
from meshcoord_agent.snapshots.parts import Part, PartDropped
from meshcoord_agent.snapshots.store import Store
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol.address import Address
from meshcoord_protocol.limits import MAX_STRIDE
from meshcoord_protocol.snapshots import Peer, PeerRequest, SnapshotId

_RETRY_SECONDS = 0.5
# A peer that is away for less than this is most likely being replaced, and needs no warning.
_TROUBLE_SECONDS = 15.0
# The stride follows the median of this many copies. The first two go to new memory, and are slow.
_COPIES_TIMED = 5
# The stride is lowered only if copies would then take at most this share of their time.
_MARGIN = 0.8


class Copier:
    """Keeps one peer supplied with the newest part that is for copying."""

    def __init__(self, store: Store, peer: Peer, say: Callable[[str], None]) -> None:
        self.peer = peer
        # The latest snapshots that the peer has got from us.
        self.copied: deque[SnapshotId] = deque(maxlen=2)
        # From when each of the latest parts was written until the peer had it.
        self.seconds: deque[float] = deque(maxlen=_COPIES_TIMED)
        self._store = store
        self._say = say
        self._failing_since: float | None = None
        self._has_warned = False
        self._tasks = BackgroundTasks(log_crash)
        self._tasks.start(self._run())

    def close(self) -> None:
        self._tasks.cancel()

    async def _run(self) -> NoReturn:
        state = self._store.state
        while True:
            await state.until(self._next_part)
            try:
                async with connect(self.peer.endpoint) as connection:
                    while await state.until(self._next_part, SILENCE_SECONDS / 2):
                        await self._copy(connection)
            except PartDropped:
                pass
            except BROKEN as error:
                self._on_trouble(error)
                await asyncio.sleep(_RETRY_SECONDS)

    def _next_part(self) -> Part | None:
        due = [part for part in self._store.taken() if part.is_for_copy]
        if not due:
            return None
        return None if self.copied and due[-1].id.snapshot <= self.copied[-1] else due[-1]

    async def _copy(self, connection: Connection) -> None:
        part, began = self._next_part(), time.monotonic()
        assert part
        try:
            await _put(connection, part, self._store.newest)
        except PartDropped:
            self.seconds.append(time.monotonic() - part.written_at)
            raise
        on_time = part.id.snapshot.number % self._store.stride == 0 and not self._failing_since
        self.seconds.append(time.monotonic() - (part.written_at if on_time else began))
        self.copied.append(part.id.snapshot)
        self._failing_since = None
        self._store.state.changed()

    def _on_trouble(self, error: BaseException) -> None:
        self._failing_since = self._failing_since or time.monotonic()
        if time.monotonic() - self._failing_since > _TROUBLE_SECONDS and not self._has_warned:
            self._has_warned = True
            where = Address(self.peer.endpoint.address, self.peer.endpoint.port)
            self._say(
                f"warning: can't copy snapshots to host {self.peer.host} at {where}: "
                f"{why_broken(error)}. Training goes on, and we keep trying."
            )


def stride_for(copiers: Sequence[Copier], interval: float, stride: int, lead: int = 0) -> int:
    """The power of two at which each copy would end before the next is due.

    It must also span `lead`, the snapshots by which this host and another are apart, or the two
    would come to hold none in common.
    """
    timed = [median(each.seconds) for each in copiers if len(each.seconds) == _COPIES_TIMED]
    per_copy = max(timed) / interval if timed and interval else stride
    while stride < min(max(per_copy, lead), MAX_STRIDE):
        stride *= 2
    while stride > 1 and max(per_copy / _MARGIN, lead) <= stride // 2:
        stride //= 2
    return stride


async def hand_over(store: Store, peers: Sequence[Peer]) -> bool:
    """Leave the newest snapshot with the first peer that takes it, since this host is going."""
    # Until a generation has a snapshot of its own, we may have the only copy of another host's.
    whole = store.whole()
    needed = store.restored or (whole and whole[-1].id.snapshot)
    parts = store.taken()[-1:] or [part for part in whole if part.id.snapshot == needed]
    for peer in peers if parts else ():
        with contextlib.suppress(*BROKEN):
            async with connect(peer.endpoint) as connection:
                for part in parts:
                    await _put(connection, part)
            return True
    return not parts


async def _put(connection: Connection, part: Part, newest: SnapshotId | None = None) -> None:
    part.senders += 1
    try:
        reply = await connection.ask(PeerRequest(part.manifest, newest, can_leave_out=True))
        if reply.wants_bytes:
            await connection.send_bytes(part.extents(without=reply.found))
            await connection.reply()
    finally:
        part.senders -= 1

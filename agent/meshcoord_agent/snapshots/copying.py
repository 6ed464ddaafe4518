"""Sending this host's parts to the peers that the coordinator has named. No worker waits for it."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NoReturn

from meshcoord_agent.core.snapshots.stride import COPIES_TIMED
from meshcoord_agent.snapshots.connection import (
    BROKEN,
    SILENCE_SECONDS,
    Connection,
    connect,
    why_broken,
)
from meshcoord_agent.snapshots.parts import Part, PartDropped
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol.address import Address
from meshcoord_protocol.snapshots import Peer, PeerRequest, SnapshotId

_RETRY_SECONDS = 0.5
# A peer that is away for less than this is most likely being replaced, and needs no warning.
_TROUBLE_SECONDS = 15.0


class Copier:
    """Keeps one peer supplied with the newest part that is for copying."""

    def __init__(self, store: PartStore, peer: Peer, say: Callable[[str], None]) -> None:
        self.peer = peer
        # The latest snapshots that the peer has got from us.
        self.copied: deque[SnapshotId] = deque(maxlen=2)
        # From when each of the latest parts was written until the peer had it.
        self.seconds: deque[float] = deque(maxlen=COPIES_TIMED)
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
        return self._store.ledger.next_to_copy(self.copied[-1] if self.copied else None)

    async def _copy(self, connection: Connection) -> None:
        part, began = self._next_part(), time.monotonic()
        assert part
        try:
            await _put(connection, part, self._store.ledger.newest)
        except PartDropped:
            self.seconds.append(time.monotonic() - part.written_at)
            raise
        on_time = (
            part.id.snapshot.number % self._store.ledger.stride == 0 and not self._failing_since
        )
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


async def hand_over(store: PartStore, peers: Sequence[Peer]) -> bool:
    """Leave the newest snapshot with the first peer that takes it, since this host is going."""
    parts = store.ledger.to_hand_over()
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
        reply = await connection.ask(
            PeerRequest(part.manifest, newest, is_retained=part.is_retained)
        )
        if reply.wants_bytes:
            await connection.send_bytes(part.extents(without=reply.found))
            await connection.reply()
    finally:
        part.senders -= 1

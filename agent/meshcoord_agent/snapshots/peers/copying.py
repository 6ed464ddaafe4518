"""Keeping other hosts supplied with this one's parts and its standing. No worker waits for it."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from meshcoord_agent.core.snapshots.protection import TROUBLE_SECONDS, Protection
from meshcoord_agent.snapshots.parts import Part, PartDropped
from meshcoord_agent.snapshots.peers.connection import (
    BROKEN,
    SILENCE_SECONDS,
    LacksMemory,
    connect,
    why_broken,
)
from meshcoord_agent.snapshots.peers.sending import Sender
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_protocol.address import Address
from meshcoord_protocol.snapshots import Peer, PeerRequest

_RETRY_SECONDS = 0.5


class Copier:
    def __init__(
        self, store: PartStore, protection: Protection[Part], peer: Peer, say: Callable[[str], None]
    ) -> None:
        self._store, self._protection, self._peer = store, protection, peer
        self._say = say
        self._failing_since: float | None = None
        self._has_warned = False

    async def run(self) -> NoReturn:
        state, next_part = self._store.state, partial(self._protection.next_to_copy, self._peer)
        while True:
            await state.until(next_part)
            try:
                async with Sender(self._store, self._peer.endpoint, gives_way=True) as sender:
                    while await state.until(next_part, SILENCE_SECONDS / 2):
                        part = next_part()
                        assert part
                        await self._copy(sender, part)
            except BROKEN as error:
                self._on_trouble(error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _copy(self, sender: Sender, part: Part) -> None:
        with contextlib.suppress(PartDropped):
            await sender.put(
                part,
                partial(self._store.ledger.is_needed, part),
                partial(self._protection.on_accepted, self._peer, part),
            )
            part.copied_to.add(self._peer)
            self._failing_since = None
            self._store.state.changed()

    def _on_trouble(self, error: BaseException) -> None:
        """A peer that is away for a moment is most likely being replaced, and needs no warning."""
        self._failing_since = self._failing_since or time.monotonic()
        has_lasted = time.monotonic() - self._failing_since > TROUBLE_SECONDS
        if has_lasted or isinstance(error, LacksMemory):
            self._protection.failing.add(self._peer)
            self._store.state.changed()
        if has_lasted and not self._has_warned:
            self._has_warned = True
            where = Address(self._peer.endpoint.address, self._peer.endpoint.port)
            self._say(
                f"warning: can't copy snapshots to host {self._peer.host} at {where}: "
                f"{why_broken(error)}. Training goes on, and we keep trying."
            )


async def keep_told(store: PartStore, protection: Protection[Part], neighbour: Peer) -> NoReturn:
    """Of every change, and often enough for it to know that we are there."""
    await store.state.until(lambda: protection.standing)
    while True:
        with contextlib.suppress(*BROKEN):
            async with connect(neighbour.endpoint) as connection:
                while told := protection.standing:
                    await connection.send(PeerRequest(told))
                    await store.state.until(
                        lambda: protection.standing != told,
                        TROUBLE_SECONDS / 3,
                    )
        await asyncio.sleep(_RETRY_SECONDS)


async def hand_over(store: PartStore, peers: Sequence[Peer]) -> bool:
    """Leave the newest snapshot with the first peer that takes it, since this host is going."""
    parts = store.ledger.to_hand_over()
    for peer in peers if parts else ():
        with contextlib.suppress(*BROKEN):
            async with Sender(store, peer.endpoint, gives_way=False) as sender:
                for part in parts:
                    await sender.put(part)
            return True
    return not parts

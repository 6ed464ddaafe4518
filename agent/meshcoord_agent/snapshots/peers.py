"""This host among the others: its port and its copiers, as the coordinator orders them."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from meshcoord_agent.core.snapshots.machine import SnapshotCore
from meshcoord_agent.core.snapshots.stride import stride_for
from meshcoord_agent.snapshots import copying
from meshcoord_agent.snapshots.copying import Copier
from meshcoord_agent.snapshots.listener import Listener
from meshcoord_agent.snapshots.parts import Part
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_protocol.address import Address
from meshcoord_protocol.snapshots import Endpoint, Peer, SnapshotStatus

_LEAST_PAUSE_SECONDS = 0.5


class Peers:
    def __init__(
        self,
        store: PartStore,
        core: SnapshotCore[Part],
        port: int,
        uses_tls: bool,
        say: Callable[[str], None],
    ) -> None:
        self._store, self._core = store, core
        self._port, self._uses_tls = port, uses_tls
        self._say = say
        self._address = ""
        self._listener: Listener | None = None
        self._copiers: dict[Peer, Copier] = {}

    @property
    def endpoint(self) -> Endpoint | None:
        return self._listener.endpoint if self._listener else None

    @property
    def stride_wanted(self) -> int:
        interval = self._core.taking.interval if self._core.has_started else 0.0
        lead = max(self._listener.leads, default=0) if self._listener else 0
        seconds = (copier.seconds for copier in self._copiers.values())
        return stride_for(seconds, interval, self._store.ledger.stride, lead)

    def latest(self) -> SnapshotStatus | None:
        return self._store.ledger.status([c.copied for c in self._copiers.values() if c.copied])

    def copy_to(self, peers: Sequence[Peer]) -> None:
        for peer in self._copiers.keys() - set(peers):
            self._copiers.pop(peer).close()
        for peer in set(peers) - self._copiers.keys():
            self._copiers[peer] = Copier(self._store, peer, self._say)

    async def run(self) -> None:
        await asyncio.gather(self._listen(), self._copy_in_pauses())

    async def hand_over(self) -> bool:
        """Whether another host has taken it."""
        self._close_copiers()
        peers = self._core.order.peers if self._core.order else ()
        if peers and not await copying.hand_over(self._store, peers):
            self._say("warning: no other host took this one's last snapshot")
            return False
        return bool(peers)

    async def close(self) -> None:
        self._close_copiers()
        if self._listener:
            await self._listener.close()

    def _close_copiers(self) -> None:
        while self._copiers:
            self._copiers.popitem()[1].close()

    async def _listen(self) -> NoReturn:
        """Our address changes when a job on one machine is joined by another."""
        while True:
            await self._store.state.until(
                lambda: self._core.order and self._core.order.address != self._address
            )
            if earlier := self._listener:
                self._listener = None
                await earlier.close()
            assert self._core.order
            self._address = self._core.order.address
            try:
                self._listener = Listener(self._store, self._address, self._port, self._uses_tls)
            except OSError as error:
                self._say(
                    f"warning: can't listen on {Address(self._address, self._port)} for "
                    f"snapshots: {os.strerror(error.errno or 0)}. Choose another --snapshot-port."
                )
            self._store.state.changed()

    async def _copy_in_pauses(self) -> NoReturn:
        """When the script pauses between two snapshots that are for copying, copy its latest."""

        def passed_by() -> Part | None:
            return next(
                (part for part in self._store.ledger.taken()[-1:] if not part.is_for_copy), None
            )

        while True:
            await self._store.state.until(passed_by)
            part = passed_by()
            assert part
            pause = max(
                _LEAST_PAUSE_SECONDS, 2 * self._store.ledger.stride * self._core.taking.interval
            )
            await asyncio.sleep(part.written_at + pause - time.monotonic())
            if part is passed_by():
                part.is_for_copy = True
                self._store.state.changed()

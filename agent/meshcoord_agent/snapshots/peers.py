"""This host among the others: its port and its copiers, as the coordinator orders them."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from typing import NoReturn

from meshcoord_agent.snapshots import copying
from meshcoord_agent.snapshots.copying import Copier
from meshcoord_agent.snapshots.listener import Listener
from meshcoord_agent.snapshots.parts import Part
from meshcoord_agent.snapshots.store import Store
from meshcoord_agent.snapshots.taking import Taking
from meshcoord_protocol.address import Address
from meshcoord_protocol.snapshots import Copying, Endpoint, Peer, SnapshotStatus

_LEAST_PAUSE_SECONDS = 0.5


class Peers:
    def __init__(self, store: Store, port: int, uses_tls: bool, say: Callable[[str], None]) -> None:
        self._store = store
        self._port, self._uses_tls = port, uses_tls
        self._say = say
        self._order: Copying | None = None
        self._address = ""
        self._listener: Listener | None = None
        self._copiers: dict[Peer, Copier] = {}
        self._taking: Taking | None = None

    @property
    def endpoint(self) -> Endpoint | None:
        return self._listener.endpoint if self._listener else None

    @property
    def stride_wanted(self) -> int:
        interval = self._taking.interval if self._taking else 0.0
        lead = max(self._listener.leads, default=0) if self._listener else 0
        return copying.stride_for(list(self._copiers.values()), interval, self._store.stride, lead)

    def latest(self) -> SnapshotStatus | None:
        """Our newest part, or the one before if only that has had the time to be copied."""
        if not (parts := self._store.taken()):
            return None
        copied = [copier.copied for copier in self._copiers.values() if copier.copied]

        def copies(part: Part) -> int:
            return sum(part.id.snapshot in each for each in copied)

        newest = parts[-1].id.snapshot.number
        shown = max((p for p in reversed(parts) if p.id.snapshot.number >= newest - 1), key=copies)
        copied_step = max(each[-1] for each in copied).step if copied else None
        return SnapshotStatus(shown.id.snapshot.step, shown.size, copies(shown), copied_step)

    def follow(self, taking: Taking) -> None:
        self._taking = taking

    def on_order(self, order: Copying) -> None:
        self._order, self._store.stride = order, order.stride
        for peer in self._copiers.keys() - set(order.peers):
            self._copiers.pop(peer).close()
        for peer in set(order.peers) - self._copiers.keys():
            self._copiers[peer] = Copier(self._store, peer, self._say)
        self._store.state.changed()

    async def run(self) -> None:
        await asyncio.gather(self._listen(), self._copy_in_pauses())

    async def hand_over(self) -> None:
        self._close_copiers()
        peers = self._order.peers if self._order else ()
        if peers and not await copying.hand_over(self._store, peers):
            self._say("warning: no other host took this one's last snapshot")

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
                lambda: self._order and self._order.address != self._address
            )
            if earlier := self._listener:
                self._listener = None
                await earlier.close()
            assert self._order
            self._address = self._order.address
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
            return next((part for part in self._store.taken()[-1:] if not part.is_for_copy), None)

        while True:
            await self._store.state.until(passed_by)
            part = passed_by()
            assert part
            assert self._taking
            pause = max(_LEAST_PAUSE_SECONDS, 2 * self._store.stride * self._taking.interval)
            await asyncio.sleep(part.written_at + pause - time.monotonic())
            if part is passed_by():
                part.is_for_copy = True
                self._store.state.changed()

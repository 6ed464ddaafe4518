"""This host among the others: its port and its copiers, as the coordinator orders them."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple, NoReturn

from meshcoord_agent.core.snapshots.machine import SnapshotCore
from meshcoord_agent.network.ports import listen_for_workers
from meshcoord_agent.snapshots.parts import Part
from meshcoord_agent.snapshots.peers import copying
from meshcoord_agent.snapshots.peers.compiled_files import CacheSharing
from meshcoord_agent.snapshots.peers.listener import Listener
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol.address import Address
from meshcoord_protocol.snapshots import Copying, Endpoint, Peer, Standing


class Port(NamedTuple):
    """Where other agents reach this one."""

    # If it is empty, the coordinator names one.
    address: str = ""
    number: int = 0
    uses_tls: bool = False


class _ForEachPeer:
    """Keeps a task running for each of some peers."""

    def __init__(self, work: Callable[[Peer], Coroutine[Any, Any, object]]) -> None:
        self._work = work
        self._tasks: dict[Peer, BackgroundTasks] = {}

    def set(self, peers: Sequence[Peer]) -> None:
        for peer in self._tasks.keys() - set(peers):
            self._tasks.pop(peer).cancel()
        for peer in set(peers) - self._tasks.keys():
            self._tasks[peer] = BackgroundTasks(log_crash)
            self._tasks[peer].start(self._work(peer))


class Peers:
    def __init__(
        self,
        store: PartStore,
        core: SnapshotCore[Part],
        port: Port,
        say: Callable[[str], None],
        sharing: CacheSharing | None,
    ) -> None:
        self._store, self._core, self._port, self._say = store, core, port, say
        self._address = ""
        self._listener: Listener | None = None
        protection = core.protection
        self._copiers = _ForEachPeer(lambda to: copying.Copier(store, protection, to, say).run())
        self._tellers = _ForEachPeer(partial(copying.keep_told, store, protection))
        self._sharing, self._fetchers = sharing, _ForEachPeer(self._fetch_compiled)
        self._fetched_from: set[Peer] = set()
        self._is_newcomer = True

    @property
    def endpoint(self) -> Endpoint | None:
        return self._listener.endpoint if self._listener else None

    @property
    def wants_compiled(self) -> bool:
        """The hosts that begin a run compile together. A later one fetches once, at the least."""
        core = self._core
        if core.has_started:
            sources = set(core.order.compile_sources if core.order else ())
            has_fetched = bool(sources) and sources <= self._fetched_from
            self._is_newcomer &= core.assignment.generation > 0 and not has_fetched
        return bool(self._sharing) and self._is_newcomer

    def on_order(self, order: Copying) -> None:
        self._copiers.set(order.peers)
        self._tellers.set(order.neighbours)
        self._fetchers.set(order.compile_sources)

    async def run(self) -> None:
        await asyncio.gather(self._listen(), self._review())

    async def hand_over(self) -> bool:
        """Whether another host has taken it."""
        self._copiers.set(())
        peers = self._core.order.peers if self._core.order else ()
        if peers and not await copying.hand_over(self._store, peers):
            self._say("warning: no other host took this one's last snapshot")
            return False
        return bool(peers)

    async def close(self) -> None:
        self._copiers.set(())
        self._tellers.set(())
        self._fetchers.set(())
        if self._listener:
            await self._listener.close()

    async def _review(self) -> NoReturn:
        protection, state = self._core.protection, self._store.state
        while True:
            earlier = protection.standing, protection.status()
            protection.review(now := time.monotonic())
            if (protection.standing, protection.status()) != earlier:
                state.changed()
            await state.next_change(
                protection.deadline - now if protection.deadline < inf else None
            )

    async def _fetch_compiled(self, source: Peer) -> None:
        def on_fetched(source: Peer) -> None:
            self._fetched_from.add(source)
            self._store.state.changed()

        if self._sharing:
            await self._sharing.keep_fetching(source, on_fetched)

    def _hear(self, standing: Standing) -> None:
        self._core.protection.hear(standing, time.monotonic())
        self._store.state.changed()

    async def _listen(self) -> NoReturn:
        """Our address changes when a job on one machine is joined by another."""

        def wanted() -> str:
            return (self._port.address or self._core.order.address) if self._core.order else ""

        while True:
            await self._store.state.until(lambda: wanted() != self._address)
            if earlier := self._listener:
                self._listener = None
                await earlier.close()
            self._address = address = wanted()
            try:
                self._listener = Listener(
                    self._store,
                    self._open_port(),
                    address,
                    self._port.uses_tls,
                    self._hear,
                    self._sharing,
                )
            except OSError as error:
                self._say(
                    f"warning: can't listen on {Address(address, self._port.number)} for "
                    f"snapshots: {os.strerror(error.errno or 0)}. Choose another --snapshot-port."
                )
            self._store.state.changed()

    def _open_port(self) -> socket.socket:
        return listen_for_workers(self._address, self._port.number, only=bool(self._port.address))

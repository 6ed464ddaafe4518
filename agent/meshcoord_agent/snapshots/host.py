"""The shell around the core of snapshots, as workers and the coordinator deal with it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

from meshcoord_agent.compiled.caches import Caches
from meshcoord_agent.config.snapshot_dir import SnapshotDir
from meshcoord_agent.core.events import StepCounter
from meshcoord_agent.core.snapshots.machine import SnapshotCore
from meshcoord_agent.core.snapshots.parts import Origin
from meshcoord_agent.snapshots.buffers import Buffer
from meshcoord_agent.snapshots.disk.host import HostDisk
from meshcoord_agent.snapshots.peers.compiled_files import CacheSharing
from meshcoord_agent.snapshots.peers.host import Peers, Port
from meshcoord_agent.snapshots.restoring import Restoring
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_agent.snapshots.writes import Writes
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol.agent import Welcome
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.snapshots import (
    Commit,
    Copying,
    EndRestore,
    Fetch,
    Fetched,
    FindSnapshots,
    Holdings,
    Pinned,
    Reserve,
    Reserved,
    RestoreOffer,
    RestoreResult,
    Share,
    Shared,
    Skip,
    SnapshotRequest,
)
from meshcoord_protocol.worker import Done, Reply

# While workers run, the coordinator hears from a host at most this often,
_REPORT_SECONDS = 0.5
# and from all of them at most this many times a second.
REPORTS_A_SECOND = 200


class HostSnapshots:
    """It starts nothing, and says nothing, until the job uses snapshots."""

    def __init__(
        self,
        welcome: Welcome,
        port: Port,
        send: Callable[[Holdings], None],
        say: Callable[[str], None],
        snapshot_dir: SnapshotDir | None = None,
        shared_caches: Caches | None = None,
    ) -> None:
        self.run_id, self._host = welcome.run_id, welcome.host_id
        self._send, self._say = send, say
        self._store = PartStore(say)
        self._core = SnapshotCore(self._store.ledger, self._store.warn_once)
        self._writes = Writes(self._store, self._core)
        sharing = CacheSharing(shared_caches, self._store.warn_once) if shared_caches else None
        self._peers = Peers(self._store, self._core, port, say, sharing)
        self.disk: HostDisk | None = None
        if snapshot_dir:
            self.disk = HostDisk(snapshot_dir, welcome, self._store, self._core, say)
        self._restoring: Restoring | None = None
        self._tasks = BackgroundTasks(log_crash)
        self._is_used = self._is_running = False
        self._told: Holdings | None = None
        self._was_handed_over = False
        if self.disk or sharing:
            self._begin()

    @property
    def step_to_lose(self) -> int | None:
        """That of the newest snapshot that this host's workers have had, if it goes with us."""
        own = [part for part in self._store.ledger.whole() if part.origin is not Origin.COPY]
        return own[-1].id.snapshot.step if own and not self._was_handed_over else None

    def on_generation_opened(self, assignment: Assignment) -> None:
        self._core.on_generation_opened(assignment)
        self._restoring, self._is_running = None, True
        self._store.state.changed()

    def on_halt(self) -> None:
        self._core.is_halting = True

    def on_generation_closed(self, counters: Sequence[StepCounter]) -> None:
        self._is_running = False
        self._core.on_generation_closed(counters)
        self._store.pinned.clear()
        self._store.state.changed()
        if self._restoring:
            for local_rank in range(len(self._core.assignment.ranks)):
                self._restoring.fetching.release(local_rank)
        self._report()

    def on_welcome(self) -> None:
        self._told = None
        self._report()

    def on_order(self, order: Copying | RestoreOffer) -> None:
        self._begin()
        self._core.on_order(order)
        if isinstance(order, Copying):
            self._peers.on_order(order)
        self._store.state.changed()

    async def answer(self, local_rank: int, request: SnapshotRequest) -> tuple[Reply, int | None]:
        """The reply to a worker, and the descriptor that goes with it."""
        if not self._core.has_started or local_rank >= len(self._core.assignment.ranks):
            raise UsageError(f"there is no local rank {local_rank}.")
        self._begin()
        try:
            reply, buffer = await self._answer(local_rank, request)
            return reply, buffer.fd if buffer else None
        except OSError as error:
            why = f"this host's agent got an error ({error.strerror}; see `ulimit -a`)"
        if isinstance(request, Fetch):
            return Fetched(refusal=why), None
        if isinstance(request, Share):
            return Shared((local_rank,) * len(request.keys)), None
        assert isinstance(request, Reserve), why
        await self._writes.skip(local_rank, Skip(request.step, request.turn, why))
        return Reserved(0, self._store.buffers_of(local_rank)), None

    async def hand_over(self, to_peer: bool = True) -> None:
        await self._writes.settle()
        self._report()
        if to_peer:
            self._was_handed_over = await self._peers.hand_over()

    async def close(self) -> None:
        if self.disk:
            self.disk.close()
        self._tasks.cancel()
        await self._peers.close()
        self._store.drop_all()

    async def _answer(
        self, local_rank: int, request: SnapshotRequest
    ) -> tuple[Reply, Buffer | None]:
        restoring = self._restoring
        match request:
            case Share():
                return await self._writes.share(local_rank, request), None
            case Reserve():
                buffer = await self._writes.reserve(local_rank, request)
                number = buffer.number if buffer else 0
                return Reserved(number, self._store.buffers_of(local_rank)), buffer
            case Pinned(buffers):
                return await self._until_one_goes(local_rank, buffers), None
            case Commit(turn):
                self._writes.commit(local_rank, turn)
            case Skip():
                await self._writes.skip(local_rank, request)
            case FindSnapshots(timeout):
                await self._writes.settle()
                return await self._restoring_for(local_rank, timeout).find(), None
            case Fetch() if restoring:
                return await restoring.fetch(local_rank, request)
            case RestoreResult(snapshot) if restoring:
                sources = restoring.fetching.sources[snapshot] if snapshot else ()
                if self.disk:
                    self.disk.on_restored(request)
                is_from_disk = snapshot in restoring.fetching.from_disk
                self._core.on_result(replace(request, is_from_disk=is_from_disk), sources)
                self._store.state.changed()
            case EndRestore() if restoring:
                restoring.fetching.release(local_rank)
        return Done(), None

    async def _until_one_goes(self, local_rank: int, pinned: tuple[int, ...]) -> Reserved:
        store = self._store
        store.pinned[local_rank] = pinned
        store.state.changed()
        await store.state.until(
            lambda: (
                not pinned
                or store.pinned.get(local_rank) is not pinned
                or set(pinned) - set(store.buffers_of(local_rank))
            )
        )
        return Reserved(0, store.buffers_of(local_rank))

    def _begin(self) -> None:
        if not self._is_used:
            self._is_used = True
            for work in (
                self._store.watch_memory,
                self._peers.run,
                self._report_news,
                self._report_rest,
            ):
                self._tasks.start(work())

    def _restoring_for(self, local_rank: int, timeout: float) -> Restoring:
        core = self._core
        if core.on_restore(local_rank):
            assert core.call
            disk = self.disk.reader(core.call, timeout) if self.disk else None
            self._restoring = Restoring(
                self._store, core.call, self._host, core.assignment, timeout, disk, self._say
            )
            self._report()
            self._store.state.changed()
        assert self._restoring
        return self._restoring

    # Reports.

    async def _report_news(self) -> NoReturn:
        """At once, for what the coordinator acts on."""
        while True:
            await self._store.state.until(self._has_news)
            self._report()

    async def _report_rest(self) -> NoReturn:
        """At a fixed rate, for what it only shows."""
        while True:
            await self._store.state.until(lambda: self._holdings() != self._told)
            self._report()
            hosts = self._core.assignment.hosts if self._core.has_started else 1
            await asyncio.sleep(max(_REPORT_SECONDS, hosts / REPORTS_A_SECOND))

    def _has_news(self) -> bool:
        now, told = self._holdings(), self._told
        if not told or not self._is_running:
            return now != told
        now = replace(now, begun=told.begun)
        if now.latest and told.latest:
            now = replace(now, parts=told.parts, latest=told.latest)
        return now != told

    def _report(self) -> None:
        if self._is_used and (holdings := self._holdings()) != self._told:
            self._told = holdings
            self._send(holdings)

    def _holdings(self) -> Holdings:
        return replace(
            self._core.holdings(),
            endpoint=self._peers.endpoint,
            disk=self.disk.report if self.disk else None,
            wants_compiled=self._peers.wants_compiled,
        )

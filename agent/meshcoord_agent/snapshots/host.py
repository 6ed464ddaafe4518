"""This host's snapshots for one run, as workers and the coordinator deal with them."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

from meshcoord_agent.config.options import Options
from meshcoord_agent.core.events import StepCounter
from meshcoord_agent.snapshots.buffers import Buffer
from meshcoord_agent.snapshots.peers import Peers
from meshcoord_agent.snapshots.restoring import Restoring
from meshcoord_agent.snapshots.store import Store
from meshcoord_agent.snapshots.taking import Taking
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol.agent import Welcome
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.snapshots import (
    Commit,
    Copying,
    EndRestore,
    Fetch,
    FindSnapshots,
    HeldPart,
    Holdings,
    Reserve,
    Reserved,
    RestoreOffer,
    RestoreResult,
    Share,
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
        options: Options,
        welcome: Welcome,
        send: Callable[[Holdings], None],
        say: Callable[[str], None],
    ) -> None:
        self.run_id, self._host = welcome.run_id, welcome.host_id
        self._send, self._say = send, say
        self._store = Store(say)
        self._peers = Peers(self._store, options.snapshot_port, bool(options.tls), say)
        self._tasks = BackgroundTasks(log_crash)
        self._is_used = False
        self._gets_offers = welcome.knows_snapshots
        self._told: Holdings | None = None
        # The step that the workers had reached when they last ended, if that is known.
        self._reached: int | None = None

        # Of the latest generation.
        self._assignment: Assignment | None = None
        self._is_running = False
        self._taking: Taking | None = None
        self._restoring: Restoring | None = None
        self._restores = Counter[int]()

    def on_generation_opened(self, assignment: Assignment) -> None:
        self._assignment, self._is_running = assignment, True
        self._store.generation, self._store.restored = assignment.generation, None
        self._taking = Taking(self._store, assignment)
        self._restoring, self._restores = None, Counter()
        self._peers.follow(self._taking)

    def on_generation_closed(self, counters: Sequence[StepCounter]) -> None:
        self._is_running = False
        self._note_step_reached(counters)
        if self._restoring:
            for local_rank in self._restores:
                self._restoring.release(local_rank)
        self._report()

    def on_welcome(self, welcome: Welcome) -> None:
        self._told, self._gets_offers = None, welcome.knows_snapshots
        self._report()

    def on_order(self, order: Copying | RestoreOffer) -> None:
        self._begin()
        if isinstance(order, Copying):
            self._peers.on_order(order)
        elif self._restoring:
            self._restoring.on_offer(order)

    async def answer(self, local_rank: int, request: SnapshotRequest) -> tuple[Reply, int | None]:
        """The reply to a worker, and the descriptor that goes with it."""
        taking, restoring = self._taking, self._restoring
        if not taking or not self._assignment or local_rank >= len(self._assignment.ranks):
            raise UsageError(f"there is no local rank {local_rank}.")
        self._begin()
        match request:
            case Share():
                return await taking.share(local_rank, request), None
            case Reserve():
                buffer = await taking.reserve(local_rank, request)
                parts = self._store.parts.values()
                held = tuple(p.buffers[local_rank].number for p in parts if local_rank in p.buffers)
                return Reserved(buffer.number if buffer else 0, held), _fd(buffer)
            case Commit():
                taking.commit(local_rank)
            case FindSnapshots() if not self._gets_offers:
                self._say("warning: restore() finds nothing, since the coordinator is too old")
                return RestoreOffer(self._store.generation, 0), None
            case FindSnapshots(timeout):
                await taking.settle()
                return await self._restoring_for(local_rank, timeout).find(), None
            case Fetch() if restoring:
                fetched, buffer = await restoring.fetch(local_rank, request)
                return fetched, _fd(buffer)
            case RestoreResult() if restoring:
                restoring.on_result(request, self._reached)
            case EndRestore() if restoring:
                restoring.release(local_rank)
        return Done(), None

    async def hand_over(self) -> None:
        if self._taking:
            await self._taking.settle()
        await self._peers.hand_over()

    async def close(self) -> None:
        self._tasks.cancel()
        await self._peers.close()
        self._store.drop_all()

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
        assert self._assignment
        self._restores[local_rank] += 1
        number = self._restores[local_rank]
        if not self._restoring or self._restoring.number < number:
            self._restoring = Restoring(
                self._store, self._host, self._assignment, number, timeout, self._say
            )
            self._report()
        return self._restoring

    def _note_step_reached(self, counters: Sequence[StepCounter]) -> None:
        first = self._store.restored.step if self._store.restored else 0
        # Given no number, step() counts its calls.
        named = [c.step + (first if c.step == c.calls else 0) for c in counters if c.calls]
        taken = list(self._taking.last_steps) if self._taking else []
        if named or (len(taken) > 1 and taken[1] == taken[0] + 1):
            self._reached = max(named + taken[-1:])
        elif taken:
            self._reached = None
        elif self._store.restored and self._reached is not None:
            self._reached = first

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
            hosts = self._assignment.hosts if self._assignment else 1
            await asyncio.sleep(max(_REPORT_SECONDS, hosts / REPORTS_A_SECOND))

    def _has_news(self) -> bool:
        now, told = self._holdings(), self._told
        if not told or not (self._is_running and now.latest and told.latest):
            return now != told
        return replace(now, parts=told.parts, latest=told.latest, stride=told.stride) != told

    def _report(self) -> None:
        if self._is_used and (holdings := self._holdings()) != self._told:
            self._told = holdings
            self._send(holdings)

    def _holdings(self) -> Holdings:
        restoring = self._restoring
        return Holdings(
            self._store.generation,
            self._peers.endpoint,
            tuple(HeldPart(part.id, part.size) for part in self._store.whole()),
            self._peers.latest(),
            self._peers.stride_wanted,
            restores=restoring.number if restoring else 0,
            wants_offer=bool(restoring and restoring.wants_offer),
            wants_all_parts=bool(restoring and restoring.wants_all_parts),
            result=restoring.result if restoring else None,
            is_taking=bool(self._taking and self._taking.last_steps),
        )


def _fd(buffer: Buffer | None) -> int | None:
    return buffer.fd if buffer else None

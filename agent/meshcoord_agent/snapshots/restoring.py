"""One call of restore() on this host: waiting for the coordinator's offer, and fetching from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from meshcoord_agent.core.snapshots.machine import RestoreCall
from meshcoord_agent.snapshots.buffers import Buffer
from meshcoord_agent.snapshots.disk.reading import DiskReader
from meshcoord_agent.snapshots.fetching import Fetching
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.snapshots import Fetch, Fetched, PartId, Peer, RestoreOffer

_NO_ANSWER = "the coordinator didn't say where the snapshots are"


class Restoring:
    def __init__(
        self,
        store: PartStore,
        call: RestoreCall,
        host: str,
        assignment: Assignment,
        timeout: float,
        disk: DiskReader | None,
        say: Callable[[str], None],
    ) -> None:
        self.fetching = Fetching(store, assignment, self._holders_of, disk, say)
        self._store = store
        self._call = call
        self._host = host
        self._assignment = assignment
        self._timeout = timeout
        self._holders: dict[PartId, list[Peer]] = {}

    async def find(self) -> RestoreOffer:
        await self._store.state.until(lambda: self._call.offer, self._timeout)
        no_offer = RestoreOffer(*self._store.ledger.attempt, reason=_NO_ANSWER)
        return replace(self._call.offer or no_offer, holders=())

    async def fetch(self, local_rank: int, request: Fetch) -> tuple[Fetched, Buffer | None]:
        try:
            part = await self.fetching.fetch(local_rank, request)
        except Unavailable as error:
            return Fetched(refusal=str(error)), None
        blocks, buffer = part.blocks.get(request.local_rank), part.buffers.get(request.local_rank)
        return Fetched("", blocks, part.ranks, buffer.offset if buffer else 0), buffer

    async def _holders_of(self, part: PartId) -> Sequence[Peer]:
        call = self._call
        if part.host_rank != self._assignment.host_rank:
            call.wants_all_parts = True
            self._store.state.changed()
        if not await self._store.state.until(lambda: not call.wants_offer, self._timeout):
            raise Unavailable(_NO_ANSWER)
        assert call.offer
        if part not in self._holders:
            self._holders = defaultdict(list)
            for holder in (each for each in call.offer.holders if each.peer.host != self._host):
                for held in holder.parts:
                    self._holders[held].append(holder.peer)
        return self._holders[part]

"""One call of restore() on this host: the coordinator's offer, and what the workers make of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from meshcoord_agent.snapshots.buffers import Buffer
from meshcoord_agent.snapshots.fetching import Fetching
from meshcoord_agent.snapshots.store import Store
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.snapshots import (
    Fetch,
    Fetched,
    PartId,
    Peer,
    RestoreOffer,
    RestoreResult,
)

_NO_ANSWER = "the coordinator didn't say where the snapshots are"
_MOST_SOURCES = 16


class Restoring:
    def __init__(
        self,
        store: Store,
        host: str,
        assignment: Assignment,
        number: int,
        timeout: float,
        say: Callable[[str], None],
    ) -> None:
        """`number` counts the generation's calls from 1."""
        self.number = number
        self.wants_all_parts = False
        self.result: RestoreResult | None = None
        self._store = store
        self._host = host
        self._assignment = assignment
        self._timeout = timeout
        self._offer: RestoreOffer | None = None
        self._fetching = Fetching(store, self._holders_of, say)

    @property
    def wants_offer(self) -> bool:
        return not self._offer or (self.wants_all_parts and not self._offer.has_all_parts)

    def on_offer(self, offer: RestoreOffer) -> None:
        is_ours = (offer.generation, offer.restores) == (self._assignment.generation, self.number)
        if is_ours and self.wants_offer:
            self._offer = offer
            self._store.state.changed()

    async def find(self) -> RestoreOffer:
        await self._store.state.until(lambda: self._offer, self._timeout)
        no_offer = RestoreOffer(self._assignment.generation, self.number, reason=_NO_ANSWER)
        return replace(self._offer or no_offer, holders=())

    async def fetch(self, local_rank: int, request: Fetch) -> tuple[Fetched, Buffer | None]:
        try:
            part = await self._fetching.fetch(local_rank, request)
        except Unavailable as error:
            return Fetched(refusal=str(error)), None
        fetched = Fetched(blocks=part.blocks.get(request.local_rank), ranks=part.ranks)
        return fetched, part.buffers.get(request.local_rank)

    def on_result(self, result: RestoreResult, reached: int | None) -> None:
        sources = self._fetching.sources[result.snapshot] if result.snapshot else set()
        named = tuple(sorted(sources)[:_MOST_SOURCES])
        self.result = self.result or replace(result, sources=named, reached=reached)
        self._store.restored = result.snapshot
        self._store.state.changed()

    def release(self, local_rank: int) -> None:
        self._fetching.release(local_rank)

    async def _holders_of(self, part: PartId) -> Sequence[Peer]:
        if part.host_rank != self._assignment.host_rank:
            self.wants_all_parts = True
            self._store.state.changed()
        if not await self._store.state.until(lambda: not self.wants_offer, self._timeout):
            raise Unavailable(_NO_ANSWER)
        assert self._offer
        holders = (each.peer for each in self._offer.holders if part in each.parts)
        return [peer for peer in holders if peer.host != self._host]

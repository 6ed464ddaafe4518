"""Sending parts to one peer, on as many connections as their size is worth."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from meshcoord_agent.snapshots.buffers import Extent
from meshcoord_agent.snapshots.parts import Part, PartDropped
from meshcoord_agent.snapshots.peers.connection import (
    Connection,
    all_or_none,
    connect,
    connections_for,
)
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_protocol.address import is_loopback
from meshcoord_protocol.snapshots import Endpoint, GetBlocks, PeerRequest, Put

# Connections take spans as they become free, so a slow one holds the end up by only one span.
_SPANS_EACH, _LEAST_SPAN, _LARGEST_SPAN = 16, 2**18, 2**24


class Sender(contextlib.AsyncExitStack):
    """Its connections stay open until its `async with` ends."""

    def __init__(self, store: PartStore, endpoint: Endpoint, gives_way: bool) -> None:
        super().__init__()
        self._store, self._endpoint = store, endpoint
        self._gives_way = gives_way and not is_loopback(endpoint.address)
        self._connections: list[Connection] = []
        # The peer's own parts are much like ours, so checksums are worth waiting for.
        self._is_alike = True

    async def put(
        self,
        part: Part,
        is_wanted: Callable[[], bool] = lambda: True,
        on_accepted: Callable[[], None] = lambda: None,
    ) -> None:
        """Raises PartDropped if it goes, or is wanted no more. The connections stay usable then."""

        def goes_on() -> bool:
            return is_wanted() and not part.is_dropped

        async def until_whole() -> None:
            await self._store.state.until(lambda: part.is_whole or not goes_on())
            if not goes_on():
                raise PartDropped("a newer snapshot has taken its place")

        if self._is_alike:
            await until_whole()
        [first] = await self._open(1)
        sizes = tuple(part.sizes[local_rank] for local_rank in range(part.ranks))
        manifest = part.manifest if part.is_whole and self._is_alike else None
        put = Put(part.id, sizes, manifest, self._store.ledger.settled, part.is_retained)
        reply = await first.ask(PeerRequest(put))
        on_accepted()
        if reply.wants_bytes:
            await self._send_bytes(part, reply.found, goes_on)
            await until_whole()
            self._is_alike = (await first.ask(PeerRequest(part.manifest))).is_alike

    async def _send_bytes(
        self, part: Part, found: Sequence[GetBlocks], goes_on: Callable[[], bool]
    ) -> None:
        extents = list(part.extents(without=found))
        size = sum(extent.size for _, extent in extents)
        connections = await self._open(connections_for(size))
        most = min(max(_LEAST_SPAN, size // len(connections) // _SPANS_EACH), _LARGEST_SPAN)
        spans = ((rank, each) for rank, extent in extents for each in extent.split(most))
        lock = threading.Lock()

        def share() -> Iterator[tuple[int, Extent]]:
            while goes_on():
                with lock:
                    span = next(spans, None)
                if not span:
                    return
                yield span

        gives_way = self._gives_way and len(connections) > 1
        await all_or_none(each.send_spans(part.id, share(), gives_way) for each in connections)

    async def _open(self, count: int) -> list[Connection]:
        lacking = range(len(self._connections), count)
        opening = (self.enter_async_context(connect(self._endpoint)) for _ in lacking)
        self._connections += await all_or_none(opening)
        return self._connections[:count]

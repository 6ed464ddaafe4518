"""Taking in other hosts' copies. Their memory is allocated as their bytes arrive."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field

from meshcoord_agent.snapshots.buffers import Extent
from meshcoord_agent.snapshots.parts import Part
from meshcoord_agent.snapshots.peers import equal_blocks
from meshcoord_agent.snapshots.peers.connection import SILENCE_SECONDS, Connection
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.snapshots import Manifest, PartId, PeerReply, Put

_GONE = "it has given that copy up"


@dataclass
class _Arrival:
    part: Part
    # Bytes that have yet to come.
    lacking: int
    # The local ranks whose buffers haven't had all their memory.
    new: set[int]
    connections: set[Connection] = field(default_factory=set)


class Receiver:
    def __init__(self, store: PartStore) -> None:
        self._store = store
        # By the host rank that is being copied.
        self._arrivals: dict[int, _Arrival] = {}

    async def begin(self, put: Put) -> PeerReply:
        answer_by = time.monotonic() + SILENCE_SECONDS / 2
        held = self._store.ledger.parts.get(put.part)
        if held and (held.is_whole or held.readers):
            return PeerReply("" if held.is_whole else "it is restoring that step")
        if earlier := self._arrivals.pop(put.part.host_rank, None):
            await self._stop(earlier)
        if not (part := await self._store.add_copy(put)):
            return PeerReply("it lacks the memory", lacks_memory=True)
        new = {rank for rank, buffer in part.buffers.items() if buffer.unallocated}
        found = await equal_blocks.fill(self._store, part, new, answer_by) if put.manifest else ()
        lacking = sum(extent.size for _, extent in part.extents(without=found))
        self._arrivals[put.part.host_rank] = _Arrival(part, lacking, new)
        return PeerReply(wants_bytes=True, found=found)

    async def take_spans(self, connection: Connection, key: PartId) -> PeerReply:
        if not (arrival := self._arrival_of(key)):
            raise Unavailable(_GONE)
        part = arrival.part

        def place(local_rank: int, start: int, size: int) -> Extent:
            extent = Extent(part.buffer(local_rank), start, size)
            if start + size > part.sizes[local_rank]:
                raise Unavailable("a span is outside its buffer")
            if local_rank in arrival.new:
                extent.in_whole_pages().allocate()
            return extent

        arrival.connections.add(connection)
        part.receivers += 1
        try:
            received = await connection.receive_spans(place)
            arrival.lacking -= received
        finally:
            arrival.connections.remove(connection)
            part.receivers -= 1
            self._store.state.changed()
        return PeerReply()

    async def complete(self, manifest: Manifest) -> PeerReply:
        if not (arrival := self._arrival_of(manifest.part)):
            return PeerReply(_GONE)
        del self._arrivals[manifest.part.host_rank]
        described, part = (
            await asyncio.to_thread(Part.of, manifest, arrival.part.origin),
            arrival.part,
        )
        if arrival.lacking or part.is_dropped or described.sizes != part.sizes:
            return PeerReply(_GONE)
        part.blocks, part.is_whole = described.blocks, True
        self._store.state.changed()
        return PeerReply(is_alike=await equal_blocks.is_alike(self._store, part))

    def _arrival_of(self, key: PartId) -> _Arrival | None:
        arrival = self._arrivals.get(key.host_rank)
        return arrival if arrival and arrival.part.id == key else None

    async def _stop(self, arrival: _Arrival) -> None:
        """So that the next copy can have its memory."""
        for connection in arrival.connections:
            connection.interrupt()
        await self._store.state.until(lambda: not arrival.connections)

"""Filling a copy from this host's own part. Under DDP, two hosts' parts are nearly the same."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

from meshcoord_agent.core.snapshots.parts import Origin
from meshcoord_agent.snapshots.buffers import Buffer, Extent, new_scratch
from meshcoord_agent.snapshots.parts import Part
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_protocol.snapshots import Blocks, GetBlocks

# Our workers write their part at about the same time as the sender's did.
_WRITING_SECONDS = 1.0
# Even sharded parts have their step counters in common.
_SHARE_WORTH_WAITING_FOR = 0.1


class EqualBlocks:
    def __init__(self, store: PartStore) -> None:
        self._store = store
        # The generation whose latest copy had little in common with our own part.
        self._not_worth_waiting_in: int | None = None

    async def fill(self, copy: Part, deadline: float) -> tuple[GetBlocks, ...]:
        """Fill in the blocks that this host has too, until the deadline, and return them."""
        parts = (part for part in self._store.ledger.parts.values() if part.origin is Origin.OWN)
        if not (own := next((p for p in parts if p.id.snapshot == copy.id.snapshot), None)):
            return ()
        if (generation := copy.id.snapshot.generation) != self._not_worth_waiting_in:
            await self._store.state.until(lambda: own.is_whole or own.is_dropped, _WRITING_SECONDS)
        if not own.is_whole:
            return ()
        found = await asyncio.to_thread(_fill, copy, own.blocks, dict(own.buffers), deadline)
        size = sum(copy.blocks[each.local_rank].sizes[n] for each in found for n in each.blocks)
        was_worth_it = size > _SHARE_WORTH_WAITING_FOR * copy.size
        self._not_worth_waiting_in = None if was_worth_it else generation
        return found


def _fill(
    copy: Part, own: Mapping[int, Blocks], buffers: Mapping[int, Buffer], deadline: float
) -> tuple[GetBlocks, ...]:
    sources = {
        (size, checksum): Extent(buffers[local_rank], start, size)
        for local_rank, blocks in own.items()
        for start, size, checksum in _each(blocks)
    }
    filled, scratch = defaultdict(list), new_scratch()
    for local_rank, blocks in copy.blocks.items():
        for number, (start, size, checksum) in enumerate(_each(blocks)):
            source = sources.get((size, checksum)) if time.monotonic() < deadline else None
            # Ours may be damaged, or a newer snapshot may be taking its memory.
            if source and copy.buffer(local_rank).fill(start, source, scratch) == checksum:
                filled[local_rank].append(number)
    return tuple(GetBlocks(copy.id, rank, tuple(numbers)) for rank, numbers in filled.items())


def _each(blocks: Blocks) -> Iterator[tuple[int, int, int]]:
    return zip(blocks.starts, blocks.sizes, blocks.checksums, strict=False)

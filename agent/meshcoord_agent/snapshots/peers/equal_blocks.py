"""Filling a copy from this host's own part. Under DDP, two hosts' parts are nearly the same."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Iterator, Mapping

from meshcoord_agent.core.snapshots.parts import Origin
from meshcoord_agent.snapshots.buffers import Buffer, Extent, new_scratch
from meshcoord_agent.snapshots.parts import Part
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_protocol.snapshots import Blocks, GetBlocks

# Our workers write their part at about the same time as the sender's did.
_WRITING_SECONDS = 1.0
# Even sharded parts have their step counters in common.
_SHARE_WORTH_WAITING_FOR = 0.1


async def fill(
    store: PartStore, copy: Part, new: Collection[int], deadline: float
) -> tuple[GetBlocks, ...]:
    """Fill in the blocks that this host has too, until the deadline, and return them.

    `new` are the local ranks whose buffers need their memory first.
    """
    if not (own := _own(store, copy)):
        return ()
    await store.state.until(lambda: own.is_whole or own.is_dropped, _WRITING_SECONDS)
    if not own.is_whole:
        return ()
    sources = await asyncio.to_thread(_sources, own, dict(own.buffers))

    def fill_buffer(local_rank: int) -> GetBlocks:
        filled, scratch = [], new_scratch()
        for number, (start, size, checksum) in enumerate(_each(copy.blocks[local_rank])):
            if (source := sources.get((size, checksum))) and time.monotonic() < deadline:
                buffer = copy.buffer(local_rank)
                if local_rank in new:
                    Extent(buffer, start, size).in_whole_pages().allocate()
                # Ours may be damaged, or a newer snapshot may be taking its memory.
                filled += [number] * (buffer.fill(start, source, scratch) == checksum)
        return GetBlocks(copy.id, local_rank, tuple(filled))

    copy.receivers += 1
    found = await asyncio.gather(*(asyncio.to_thread(fill_buffer, rank) for rank in copy.blocks))
    copy.receivers -= 1
    return tuple(each for each in found if each.blocks)


async def is_alike(store: PartStore, copy: Part) -> bool:
    """Whether `fill` would have been worth its while."""
    if not (own := _own(store, copy)) or not own.is_whole:
        return False

    def in_common() -> int:
        ours = {checksum for blocks in own.blocks.values() for checksum in blocks.checksums}
        theirs = (block for blocks in copy.blocks.values() for block in _each(blocks))
        return sum(size for _, size, checksum in theirs if checksum in ours)

    return await asyncio.to_thread(in_common) > _SHARE_WORTH_WAITING_FOR * copy.size


def _own(store: PartStore, copy: Part) -> Part | None:
    parts = (part for part in store.ledger.parts.values() if part.origin is Origin.OWN)
    return next((part for part in parts if part.id.snapshot == copy.id.snapshot), None)


def _sources(own: Part, buffers: Mapping[int, Buffer]) -> dict[tuple[int, int], Extent]:
    return {
        (size, checksum): Extent(buffers[local_rank], start, size)
        for local_rank, blocks in own.blocks.items()
        for start, size, checksum in _each(blocks)
    }


def _each(blocks: Blocks) -> Iterator[tuple[int, int, int]]:
    return zip(blocks.starts, blocks.sizes, blocks.checksums, strict=False)

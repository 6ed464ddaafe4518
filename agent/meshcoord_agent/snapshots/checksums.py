"""Cutting what a worker has written into blocks, and hashing those on several cores."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, groupby

from meshcoord_agent.snapshots.parts import Part
from meshcoord_protocol.snapshots import Blocks, starts_of

# The most that is fetched and verified for the sake of one byte.
_BLOCK_BYTES = 4 * 2**20
# What a thread takes on at a time.
_BATCH_BYTES = 64 * 2**20
# Each hashes some 4 GB a second. The rest of the cores are left to training.
THREADS = min(16, max(2, len(os.sched_getaffinity(0)) // 4))

_threads = ThreadPoolExecutor(THREADS, "snapshot checksums")

# A block's start and size.
_Span = tuple[int, int]


async def checksum(part: Part, local_rank: int, pieces: Sequence[int]) -> Blocks:
    """The blocks of pieces of these sizes. Raises PartDropped as soon as it is in vain."""

    def hashes(batch: list[_Span]) -> list[int]:
        return list(part.buffer(local_rank).hashes(batch))

    def begin() -> tuple[tuple[int, ...], list[list[_Span]], list[int]]:
        *data, index = pieces  # The index isn't split.
        split = (min(_BLOCK_BYTES, n - at) for n in data for at in range(0, n, _BLOCK_BYTES))
        sizes = (*split, index)
        spans = zip(starts_of(sizes), sizes, strict=False)
        batches = [list(each) for _, each in groupby(spans, lambda span: span[0] // _BATCH_BYTES)]
        return sizes, batches, hashes(batches.pop()) if len(batches) == 1 else []

    loop = asyncio.get_running_loop()
    sizes, batches, only = await loop.run_in_executor(_threads, begin)
    found = await asyncio.gather(*(loop.run_in_executor(_threads, hashes, b) for b in batches))
    return Blocks(sizes, tuple(chain(only, *found)))

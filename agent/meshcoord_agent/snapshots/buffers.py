"""Shared memory for one rank's state. It has no name, so it can't outlast its processes."""

from __future__ import annotations

import asyncio
import itertools
import mmap
import os
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from meshcoord_agent.template import linux
from meshcoord_agent.workers.memory import Memory
from meshcoord_protocol.snapshots import Blocks, starts_of

# The most that is fetched and verified for the sake of one byte.
_BLOCK_BYTES = 4 * 2**20
# An index is a little longer or shorter at each step, which shouldn't take a new buffer.
_SLACK = 2**17


class Buffer:
    _numbers = itertools.count(1)

    def __init__(self, size: int) -> None:
        """It takes no memory until that is allocated."""
        self.number = next(self._numbers)
        self.size = size + -size % mmap.PAGESIZE + _SLACK
        self.fd = linux.memory_file()
        weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, self.size)

    def suits(self, size: int) -> bool:
        return size <= self.size <= size + size // 16 + 2 * _SLACK

    def all(self) -> list[Extent]:
        return [Extent(self, 0, self.size)]

    def extents(self, blocks: Blocks, numbers: Iterable[int]) -> list[Extent]:
        return [Extent(self, blocks.starts[number], blocks.sizes[number]) for number in numbers]

    def checksum(self, pieces: Sequence[int]) -> Blocks:
        """The blocks of pieces of these sizes. The last piece is the index, which isn't split."""
        *data, index = pieces
        split = (min(_BLOCK_BYTES, n - at) for n in data for at in range(0, n, _BLOCK_BYTES))
        sizes, view = (*split, index), self._map()
        spans = zip(starts_of(sizes), sizes, strict=False)
        return Blocks(sizes, tuple(xxh3_64_intdigest(view[at : at + n]) for at, n in spans))

    def damaged(self, blocks: Blocks, among: Iterable[int]) -> list[int]:
        view = self._map()
        found = ((n, xxh3_64_intdigest(view[blocks.starts[n] :][: blocks.sizes[n]])) for n in among)
        return [number for number, checksum in found if checksum != blocks.checksums[number]]

    def _map(self) -> memoryview:
        """Keep it only briefly. Mapped memory would draw the OOM killer to the agent."""
        return memoryview(mmap.mmap(self.fd, self.size))


class Extent(NamedTuple):
    """Some of a buffer's bytes."""

    buffer: Buffer
    start: int
    size: int

    def map(self) -> memoryview:
        """All pages at once, which is much quicker than a fault for each."""
        lead, flags = self.start % mmap.PAGESIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE
        pages = mmap.mmap(self.buffer.fd, lead + self.size, flags, offset=self.start - lead)
        return memoryview(pages)[lead:]


class Allocator:
    """Takes and frees buffers' memory in one thread, so that each check sees all before it."""

    def __init__(self) -> None:
        self._memory = Memory()
        self._thread = ThreadPoolExecutor(1, "snapshot memory")

    async def shortage(self, wanted: int, reserves: float = 1) -> str:
        """Why this many more bytes are too many. Empty if they aren't."""
        return await asyncio.wrap_future(self._thread.submit(self._shortage, wanted, reserves))

    async def allocate(self, extents: Sequence[Extent], headroom: int = 0) -> str:
        """Take the memory for these, if `headroom` more would fit. Or say why not."""

        def allocate() -> str:
            if why_not := self._shortage(headroom + sum(each.size for each in extents), 1):
                return why_not
            try:
                for each in extents:
                    os.posix_fallocate(each.buffer.fd, each.start, each.size)
            except OSError as error:
                return f"the kernel refused it: {error.strerror}"
            return ""

        return await asyncio.wrap_future(self._thread.submit(allocate))

    def free(self, buffer: Buffer) -> None:
        """Give its memory back, even if a worker or a worker's child still has it mapped."""
        self._thread.submit(lambda: linux.punch_hole(buffer.fd, buffer.size))

    def _shortage(self, wanted: int, reserves: float) -> str:
        return str(self._memory.shortage(reserves, wanted) or "")

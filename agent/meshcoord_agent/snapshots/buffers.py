"""Shared memory for one rank's state. It has no name, so it can't outlast its processes."""

from __future__ import annotations

import itertools
import mmap
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from meshcoord_agent.template import linux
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

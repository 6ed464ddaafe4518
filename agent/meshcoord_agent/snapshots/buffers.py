"""Shared memory for one rank's state. It has no name, so it can't outlast its processes."""

from __future__ import annotations

import itertools
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from xxhash import xxh3_64

from meshcoord_agent.processes import linux
from meshcoord_protocol.memory import huge_pages
from meshcoord_protocol.snapshots import Blocks

_READ_BYTES = 2**20
# An index is a little longer or shorter at each step, which shouldn't take a new buffer.
_SLACK = 2**17


class MemoryFile:
    """A file in memory, which holds buffers one after another."""

    def __init__(self) -> None:
        self.fd = linux.memory_file()
        weakref.finalize(self, os.close, self.fd)
        self._end = 0

    def extend(self, size: int) -> int:
        """Where these new bytes begin. They take no memory until that is allocated."""
        offset = self._end + -self._end % huge_pages.SIZE
        os.ftruncate(self.fd, offset + size)
        self._end = offset + size
        return offset


class Buffer:
    _numbers = itertools.count(1)

    def __init__(self, size: int, shared: MemoryFile | None = None) -> None:
        """It has a file of its own, unless it is given one to share."""
        self.number = next(self._numbers)
        self.size = size + -size % mmap.PAGESIZE + _SLACK
        self._file, self._is_alone = shared or MemoryFile(), not shared
        self.fd, self.offset = self._file.fd, self._file.extend(self.size)

    def suits(self, size: int) -> bool:
        """Whether it can be written again. A worker maps the whole file for that."""
        return self._is_alone and size <= self.size <= size + size // 16 + 2 * _SLACK

    def all(self) -> list[Extent]:
        return [Extent(self, 0, self.size)]

    def extents(self, blocks: Blocks, numbers: Iterable[int]) -> list[Extent]:
        return [Extent(self, blocks.starts[number], blocks.sizes[number]) for number in numbers]

    @property
    def unallocated(self) -> int:
        """Of those that were asked for. It must have a file of its own."""
        return max(0, self.size - _SLACK - os.fstat(self.fd).st_blocks * 512)

    def damaged(self, blocks: Blocks, among: Sequence[int]) -> list[int]:
        found = self.hashes((blocks.starts[n], blocks.sizes[n]) for n in among)
        return [n for n, hashed in zip(among, found, strict=True) if hashed != blocks.checksums[n]]

    def fill(self, start: int, source: Extent, scratch: memoryview) -> int:
        """Copy another buffer's bytes to this place, and return their checksum."""
        hashed = xxh3_64()
        for chunk in source.read(scratch):
            hashed.update(chunk)
            start += os.pwrite(self.fd, chunk, self.offset + start)
        return hashed.intdigest()

    def hashes(self, spans: Iterable[tuple[int, int]]) -> Iterator[int]:
        scratch = new_scratch()
        for start, size in spans:
            hashed = xxh3_64()
            for chunk in Extent(self, start, size).read(scratch):
                hashed.update(chunk)
            yield hashed.intdigest()


class Extent(NamedTuple):
    """Some of a buffer's bytes."""

    buffer: Buffer
    start: int
    size: int

    @property
    def offset(self) -> int:
        """Where they begin in the buffer's file."""
        return self.buffer.offset + self.start

    def allocate(self) -> None:
        huge_pages.allocate(self.buffer.fd, self.offset, self.size)

    def in_whole_pages(self) -> Extent:
        """With the rest of the huge pages that it touches."""
        start, end = self.start - self.start % huge_pages.SIZE, self.start + self.size
        end = min(end + -end % huge_pages.SIZE, self.buffer.size)
        return Extent(self.buffer, start, end - start)

    def split(self, most: int) -> Iterator[Extent]:
        for at in range(0, self.size, most):
            yield Extent(self.buffer, self.start + at, min(most, self.size - at))

    def read(self, scratch: memoryview) -> Iterator[memoryview]:
        """Its bytes, in chunks that overwrite each other. It is quicker than mapping each page."""
        for at in range(0, self.size, len(scratch)):
            yield scratch[
                : os.preadv(self.buffer.fd, [scratch[: self.size - at]], self.offset + at)
            ]

    def map(self) -> memoryview:
        """Keep it only briefly. Mapped memory would draw the OOM killer to the agent."""
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        return huge_pages.map_file(self.buffer.fd, flags, self.offset, self.size)


def new_scratch() -> memoryview:
    """Memory to read through, which fits in the CPU's cache."""
    return memoryview(bytearray(_READ_BYTES))


def joined(extents: Iterable[Extent], within: int = mmap.PAGESIZE) -> list[Extent]:
    """One buffer's extents, which are in order, with those that are this near made one."""
    runs: list[Extent] = []
    for each in extents:
        if runs and each.start - runs[-1].start - runs[-1].size < within:
            runs[-1] = runs[-1]._replace(size=each.start + each.size - runs[-1].start)
        else:
            runs.append(each)
    return runs

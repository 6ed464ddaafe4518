"""Shared memory for one rank's state. It has no name, so it can't outlast its processes."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from xxhash import xxh3_64

from meshcoord_agent.template import linux
from meshcoord_protocol.snapshots import Blocks, starts_of

# The most that is fetched and verified for the sake of one byte.
_BLOCK_BYTES = 4 * 2**20
_READ_BYTES = 2**20
# An index is a little longer or shorter at each step, which shouldn't take a new buffer.
_SLACK = 2**17
# What one page of a page table's 8-byte entries spans.
_HUGE_PAGE = mmap.PAGESIZE**2 // 8
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p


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
        sizes = (*split, index)
        return Blocks(sizes, tuple(self._hashes(zip(starts_of(sizes), sizes, strict=False))))

    def damaged(self, blocks: Blocks, among: Sequence[int]) -> list[int]:
        found = self._hashes((blocks.starts[n], blocks.sizes[n]) for n in among)
        return [n for n, hashed in zip(among, found, strict=True) if hashed != blocks.checksums[n]]

    def _hashes(self, spans: Iterable[tuple[int, int]]) -> Iterator[int]:
        """Reading through the CPU's cache is quicker than mapping each page."""
        cached = memoryview(bytearray(_READ_BYTES))
        for start, size in spans:
            hashed = xxh3_64()
            for at in range(0, size, _READ_BYTES):
                hashed.update(cached[: os.preadv(self.fd, [cached[: size - at]], start + at)])
            yield hashed.intdigest()


class Extent(NamedTuple):
    """Some of a buffer's bytes."""

    buffer: Buffer
    start: int
    size: int

    def allocate(self) -> None:
        """In huge pages, as far as the kernel has them. Mapping those costs next to nothing."""
        fd, first = self.buffer.fd, self.start + -self.start % _HUGE_PAGE
        for start in range(first, self.start + self.size - _HUGE_PAGE + 1, _HUGE_PAGE):
            # The kernel fills in the rest. It takes no other advice for shared memory by default.
            os.posix_fallocate(fd, start, 1)
            page = _map(fd, start, _HUGE_PAGE, mmap.MAP_SHARED)
            if _libc.madvise(_address(page), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE):
                break
        os.posix_fallocate(fd, self.start, self.size)

    def map(self) -> memoryview:
        """Keep it only briefly. Mapped memory would draw the OOM killer to the agent."""
        lead, flags = self.start % mmap.PAGESIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE
        return _map(self.buffer.fd, self.start - lead, lead + self.size, flags)[lead:]


def joined(extents: Iterable[Extent]) -> list[Extent]:
    """One buffer's extents, which are in order, with those that are within a page made one."""
    runs: list[Extent] = []
    for each in extents:
        if runs and each.start - runs[-1].start - runs[-1].size < mmap.PAGESIZE:
            runs[-1] = runs[-1]._replace(size=each.start + each.size - runs[-1].start)
        else:
            runs.append(each)
    return runs


def _map(fd: int, offset: int, size: int, flags: int) -> memoryview:
    """At an address where the file's huge pages line up, which `mmap.mmap` can't be asked for."""
    room = memoryview(mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE))
    view = room[(offset - ctypes.addressof(_address(room))) % _HUGE_PAGE :][:size]
    at, access = _address(view), mmap.PROT_READ | mmap.PROT_WRITE
    length, position = ctypes.c_size_t(size), ctypes.c_int64(offset)
    if _libc.mmap(at, length, access, flags | _MAP_FIXED, fd, position) != ctypes.addressof(at):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return view


def _address(view: memoryview) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * 0).from_buffer(view)

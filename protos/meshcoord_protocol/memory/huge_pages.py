"""Huge pages for snapshots' files. Mapping small ones takes longer than copying their bytes."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import weakref
from pathlib import Path

# What one page of a page table's 8-byte entries spans.
SIZE = mmap.PAGESIZE**2 // 8
_PROT_NONE, _MAP_FIXED, _MAP_FAILED, _MADV_COLLAPSE = 0, 0x10, -1, 25
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def allocate(fd: int, start: int, size: int) -> None:
    """Give these bytes of a file their memory: in huge pages, as far as the kernel has them."""
    pages = range(start + -start % SIZE, start + size - SIZE + 1, SIZE)
    for page in pages if pages and _are_allowed() else ():
        # The kernel fills in the rest. By default it takes no other advice for shared memory.
        os.posix_fallocate(fd, page, 1)
        view = map_file(fd, mmap.MAP_SHARED, page, SIZE)
        if _libc.madvise(view.obj, SIZE, _MADV_COLLAPSE):
            break  # Each further try could cost a search through all of memory.
    os.posix_fallocate(fd, start, size)


def map_file(
    fd: int, flags: int, start: int = 0, size: int | None = None, access: int = _READ_WRITE
) -> memoryview:
    """Map it where its huge pages line up, which `mmap.mmap` can't be asked to do."""
    lead = start % mmap.PAGESIZE
    offset, length = start - lead, lead + (os.fstat(fd).st_size - start if size is None else size)
    room = _map(0, length + SIZE, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    address = room + (offset - room) % SIZE
    memory = (ctypes.c_char * length).from_address(address)
    # It lasts as long as any view does, and exit handlers may still take a snapshot.
    weakref.finalize(memory, _libc.munmap, room, length + SIZE).atexit = False
    _map(address, length, access, flags | _MAP_FIXED, fd, offset)
    return memoryview(memory).cast("B")[lead:]


def _map(address: int, size: int, access: int, flags: int, fd: int, offset: int) -> int:
    if (mapped := int(_libc.mmap(address, size, access, flags, fd, offset))) == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped


def _are_allowed() -> bool:
    """The kernel would give them even where the host's owner has turned them off."""
    with contextlib.suppress(OSError):
        return "[never]" not in _SETTING.read_text()
    return False

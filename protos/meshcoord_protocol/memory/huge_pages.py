"""Huge pages for snapshots' files. Mapping small ones takes longer than copying their bytes."""

from __future__ import annotations

import ctypes
import mmap
import os

# What one page of a page table's 8-byte entries spans.
_HUGE_PAGE = mmap.PAGESIZE**2 // 8
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p


def allocate(fd: int, start: int, size: int) -> None:
    """Give these bytes of a file their memory: in huge pages, as far as the kernel has them."""
    for page in range(start + -start % _HUGE_PAGE, start + size - _HUGE_PAGE + 1, _HUGE_PAGE):
        # The kernel fills in the rest. By default it takes no other advice for shared memory.
        os.posix_fallocate(fd, page, 1)
        view = map_file(fd, mmap.MAP_SHARED, page, _HUGE_PAGE)
        if _libc.madvise(_pointer(view), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE):
            break
    os.posix_fallocate(fd, start, size)


def map_file(fd: int, flags: int, start: int = 0, size: int | None = None) -> memoryview:
    """Map it where its huge pages line up, which `mmap.mmap` can't be asked to do."""
    lead = start % mmap.PAGESIZE
    offset, length = start - lead, lead + (os.fstat(fd).st_size - start if size is None else size)
    # The file takes the place of a part of this, and is unmapped with it.
    room = memoryview(mmap.mmap(-1, length + _HUGE_PAGE, mmap.MAP_PRIVATE))
    view = room[(offset - ctypes.addressof(_pointer(room))) % _HUGE_PAGE :][:length]
    at, access = _pointer(view), mmap.PROT_READ | mmap.PROT_WRITE
    flags, position = flags | _MAP_FIXED, ctypes.c_int64(offset)
    if _libc.mmap(at, ctypes.c_size_t(length), access, flags, fd, position) != ctypes.addressof(at):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return view[lead:]


def _pointer(view: memoryview) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * 0).from_buffer(view)

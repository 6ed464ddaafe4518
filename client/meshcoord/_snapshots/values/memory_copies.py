"""Copying runs of bytes on as many cores as a rank can count on, since its training waits."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

# The destination's address, the source's, and the size.
Run = tuple[int, int, int]

# More than this gain little, and a thread isn't worth starting for less.
_MOST_THREADS, _LEAST_BYTES_EACH = 8, 4 * 2**20


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def copy_all(runs: Sequence[Run]) -> None:
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    *starts, total = accumulate((size for _, _, size in runs), initial=0)
    threads = max(1, min(_MOST_THREADS, cores, total // _LEAST_BYTES_EACH))

    def copy_share(share: int) -> None:
        first, last = total * share // threads, total * (share + 1) // threads
        for (destination, source, size), start in zip(runs, starts, strict=True):
            begin, end = max(0, first - start), min(size, last - start)
            if begin < end:
                ctypes.memmove(destination + begin, source + begin, end - begin)

    # They end here, so that a script may fork whenever it likes.
    with ThreadPoolExecutor(threads, "meshcoord copy") as pool:
        others = pool.map(copy_share, range(1, threads))
        copy_share(0)
        list(others)

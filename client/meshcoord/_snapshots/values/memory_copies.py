"""Copying runs of bytes on as many cores as a rank can count on, since its training waits."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from itertools import accumulate

# The destination's address, the source's, and the size.
Run = tuple[int, int, int]

# More than this gain little, and a thread isn't worth starting for less.
_MOST_THREADS, _LEAST_BYTES_EACH = 8, 4 * 2**20
# The name of a thread for which training doesn't wait, and which so takes no other cores from it.
BACKGROUND = "meshcoord snapshot"


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def copy_all(runs: Sequence[Run]) -> None:
    *starts, total = accumulate((size for _, _, size in runs), initial=0)

    def copy_share(share: int, threads: int) -> None:
        first, last = total * share // threads, total * (share + 1) // threads
        for (destination, source, size), start in zip(runs, starts, strict=True):
            begin, end = max(0, first - start), min(size, last - start)
            if begin < end:
                ctypes.memmove(destination + begin, source + begin, end - begin)

    in_shares(copy_share, total)


def in_shares(work: Callable[[int, int], None], size: int) -> None:
    """Call `work` once in each of some threads, with the thread's number and how many they are."""
    if size < 2 * _LEAST_BYTES_EACH or threading.current_thread().name == BACKGROUND:
        work(0, 1)
        return
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    threads = max(1, min(_MOST_THREADS, cores, size // _LEAST_BYTES_EACH))
    errors: list[Exception] = []

    def work_on(share: int) -> None:
        try:
            work(share, threads)
        except Exception as error:
            errors.append(error)

    # They end here, so that a script may fork at any time. No pool would start during an exit.
    others = [threading.Thread(target=work_on, args=[share]) for share in range(1, threads)]
    for thread in others:
        thread.start()
    try:
        work(0, threads)
    finally:
        for thread in others:
            thread.join()
    if errors:
        raise errors[0]

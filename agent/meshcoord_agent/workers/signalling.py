"""Which of a worker's processes get a signal. A worker may be a wrapper, and have children."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Collection, Iterable

import psutil

from meshcoord_hooks.sigterm import catches

_POLL_SECONDS = 0.02


def forward(signum: int, pid: int) -> bool:
    """Signal the process if it has a handler, or else its children. True if any was signalled."""
    with contextlib.suppress(OSError, psutil.Error):
        process = psutil.Process(pid)
        if catches(pid, signum):
            process.send_signal(signum)
            return True
        reached = [child for child in process.children() if forward(signum, child.pid)]
        return bool(reached)
    return False


async def signal_helpers_last(leader: int, signum: int, scripts: Collection[int]) -> None:
    """Signal a process group, but the children of these scripts only once those have exited.

    A script that handles the signal may need its data loaders, or an upload, in order to save.
    """
    handlers, helpers = [], set()
    for pid in scripts:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if not _is_pool_process(process):
                helpers.update(process.children(recursive=True))
                handlers.append(process)
    helpers.difference_update(handlers)
    _signal(signum, (each for each in _group(leader) if each not in helpers))
    while any(map(_is_running, handlers)):
        await asyncio.sleep(_POLL_SECONDS)
    _signal(signum, helpers.intersection(_group(leader)))


def _is_pool_process(process: psutil.Process) -> bool:
    return any("from multiprocessing." in word for word in process.cmdline())


def _group(leader: int) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == leader:
                members.append(psutil.Process(pid))
    return members


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _signal(signum: int, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signum)

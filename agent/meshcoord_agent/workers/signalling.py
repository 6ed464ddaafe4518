"""Which of a worker's processes get a signal, and when. A worker may be a wrapper, or be saving."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from signal import SIGKILL, SIGTERM

import psutil

from meshcoord_agent.core.effects import SignalWorker
from meshcoord_agent.core.events import Event, Handler, SaveInterrupted, Saving, SavingChanged
from meshcoord_agent.workers.disk import unless_disk_fails
from meshcoord_agent.workers.hook_server import HookServer
from meshcoord_agent.workers.saves import SaveWatch
from meshcoord_agent.workers.step_counters import StepCounters
from meshcoord_hooks.sigterm import catches

_POLL_SECONDS, _SAVE_POLL_SECONDS, _LOOK_SECONDS = 0.02, 0.1, 1.0
# The core must hear of a save within the half second that it gives a signalled worker.
_DISK_SECONDS = 0.2


class Signaller:
    """Signals a generation's workers, and tells the core of the saves that it should wait for."""

    def __init__(
        self,
        hooks: HookServer,
        counters: StepCounters,
        emit: Callable[[Event], None],
        signal_group: Callable[[int, int], None],
        our_threads: Mapping[int, int],
    ) -> None:
        self._hooks, self._counters = hooks, counters
        self._emit, self._signal_group = emit, signal_group
        self._saves = [SaveWatch(our_threads) for _ in hooks.pythons]
        self._signalled: dict[int, list[int]] = {}
        self._told: dict[int, Saving | None] = {}
        # The local ranks that have no process left.
        self._gone: set[int] = set()

    async def watch_saves(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await unless_disk_fails(lambda: self._look(range(len(self._saves))), seconds=None)

    async def signal(self, order: SignalWorker) -> None:
        """It goes on until it is cancelled, since a handler may yet lead to a save."""
        tell = partial(self._tell, order.local_rank)
        if order.signum in (SIGTERM, SIGKILL):  # Ctrl-C is meant to interrupt.
            await self._let_save_finish(order)
        traps, scripts = self._traps(order), self._handlers(order)
        tell(Saving.TRAP if traps else None)
        self._signalled[order.local_rank] = self._hooks.pids_of(order.local_rank)
        if traps and order.signum is SIGKILL:  # That is meant for the script alone.
            _signal(SIGTERM, _group(order.pid))
            self.kill_scripts(order.local_rank)
        elif not scripts:
            self._signal_group(order.pid, order.signum)

        async def follow() -> None:
            while True:
                await asyncio.sleep(_SAVE_POLL_SECONDS)
                is_saving = await self._is_saving(order)
                has_trap = any(map(_is_running, traps))
                tell(Saving.CHECKPOINT if is_saving else Saving.TRAP if has_trap else None)

        sending = [_signal_helpers_last(order.pid, order.signum, scripts)] if scripts else []
        await asyncio.gather(*sending, follow())

    async def _let_save_finish(self, order: SignalWorker) -> None:
        """A handler may cut the save short, but may also need time for one of its own."""
        handlers_turn = time.monotonic() + order.handler_waits
        is_first = True
        while await self._is_saving(order, looks=is_first):
            if time.monotonic() >= handlers_turn and self._handlers(order):
                self._emit(SaveInterrupted(order.local_rank))
                return
            self._tell(order.local_rank, Saving.CHECKPOINT)
            await asyncio.sleep(_SAVE_POLL_SECONDS)
            is_first = False

    def kill_scripts(self, local_rank: int) -> None:
        """A trap may have started another Python since the signal. That one is left alone."""
        for pid in set(self._hooks.pids_of(local_rank)) & set(self._signalled.get(local_rank, ())):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, SIGKILL)

    def _handlers(self, order: SignalWorker) -> list[int]:
        return [pid for pid in self._hooks.pids_of(order.local_rank) if catches(pid, order.signum)]

    def _tell(self, local_rank: int, saving: Saving | None) -> None:
        if saving is not self._told.get(local_rank):
            self._told[local_rank] = saving
            self._emit(SavingChanged(local_rank, saving))

    def _look(self, local_ranks: Iterable[int]) -> None:
        counters, groups = self._counters.read(), _groups()
        for local_rank in local_ranks:
            steps = counters[local_rank].calls + counters[local_rank].inferred
            written = self._counters.written_by_last_step(local_rank)
            pythons = set(self._hooks.pids_of(local_rank))
            helpers = {pid for each in groups.values() if pythons & each for pid in each} - pythons
            self._saves[local_rank].look(pythons, steps, written)
            self._saves[local_rank].look_at_helpers(helpers, pythons)

    async def _is_saving(self, order: SignalWorker, looks: bool = False) -> bool:
        if order.local_rank in self._gone:  # Or a look that is slow would pass for a save.
            return False
        pythons = self._hooks.pythons[order.local_rank]
        # Once its script and its threads are through, no other file will follow the open ones.
        may_pause = any(
            each.handler is Handler.CLEANING_UP or not (each.has_failed or each.has_ended)
            for each in pythons
        )

        def look() -> bool:
            self._look([order.local_rank] if looks else [])
            group = _group(order.pid)
            if not (may_pause or any(map(_is_running, group))):
                self._gone.add(order.local_rank)
            return self._saves[order.local_rank].is_saving([it.pid for it in group], may_pause)

        # A file system may hold a look at a file up until all that was written to it is safe.
        looking = asyncio.ensure_future(unless_disk_fails(look, seconds=None))
        try:
            if not (await asyncio.wait([looking], timeout=_DISK_SECONDS))[0]:
                self._tell(order.local_rank, Saving.CHECKPOINT)
            return bool(await looking)
        finally:
            looking.cancel()

    def _traps(self, order: SignalWorker) -> list[psutil.Process]:
        """The wrappers that catch the signal, and whose handlers we can't see."""
        pythons, found = self._hooks.pids_of(order.local_rank), []
        signum = SIGTERM if order.signum is SIGKILL else order.signum
        with contextlib.suppress(psutil.Error):
            due = [] if order.pid in pythons else [psutil.Process(order.pid)]
            while due:
                if catches((process := due.pop()).pid, signum):
                    found.append(process)
                due += [child for child in process.children() if child.pid not in pythons]
        return found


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


async def _signal_helpers_last(leader: int, signum: int, scripts: Collection[int]) -> None:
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


def _groups() -> dict[int, set[int]]:
    """The members of each process group, by its leader."""
    groups = defaultdict(set)
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            groups[os.getpgid(pid)].add(pid)
    return groups


def _group(leader: int) -> list[psutil.Process]:
    members = []
    for pid in sorted(_groups().get(leader, ())):
        with contextlib.suppress(psutil.Error):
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

"""For how long each worker has used no CPU, device, disk or network. In doubt, it has used some."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, NoReturn

import psutil

from meshcoord_agent.core.events import Event, WorkersRested
from meshcoord_agent.devices.interface import Inventory
from meshcoord_agent.network.tcp_sockets import TcpSocket, tcp_sockets
from meshcoord_agent.processes import linux
from meshcoord_common.background import in_daemon_thread
from meshcoord_protocol.job import Assignment, devices_of_worker

_LOOK_SECONDS, _GLANCES = 1.0, 20
# Watchdogs and progress bars stay below these, in a second.
_CPU_SECONDS, _FILE_BYTES, _NETWORK_BYTES, _WAKE_UPS = 0.05, 2**14, 2**10, 2
_AT_WORK = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


class _Use(NamedTuple):
    """Totals for a worker and its descendants."""

    cpu_seconds: float
    file_bytes: int
    # By each connection's inode.
    network_bytes: dict[int, int]
    # Other kinds of socket count no bytes. By each thread that waits on one: how often it has run.
    wake_ups: dict[int, int]
    # A process waits for a core or a disk, or a connection for the network.
    is_held_up: bool

    def is_rest_since(self, earlier: _Use) -> bool:
        moved = sum(n - earlier.network_bytes.get(i, 0) for i, n in self.network_bytes.items())
        woken = (n - earlier.wake_ups.get(thread, n) for thread, n in self.wake_ups.items())
        return (
            not (self.is_held_up and earlier.is_held_up)
            and abs(self.cpu_seconds - earlier.cpu_seconds) < _CPU_SECONDS
            and abs(self.file_bytes - earlier.file_bytes) < _FILE_BYTES
            and moved < _NETWORK_BYTES
            # A connection that has closed has taken its count with it.
            and self.network_bytes.keys() == earlier.network_bytes.keys()
            and max(woken, default=0) < _WAKE_UPS
        )


class RestWatch:
    def __init__(
        self,
        assignment: Assignment,
        inventory: Inventory,
        emit: Callable[[Event], None],
        say: Callable[[str], None],
        our_threads: Mapping[int, int],
    ) -> None:
        """`our_threads` are by process. Their answers to us are no work of the script's."""
        # By local rank: its process, and how many requests the agent is working on for it.
        self.pids: dict[int, int] = {}
        self.requests = Counter[int]()
        self._assignment, self._inventory = assignment, inventory
        self._emit, self._say, self._our_threads = emit, say, our_threads
        self._uses: dict[int, _Use] = {}
        # By local rank, the processes of those that seemed at rest.
        self._watched: dict[int, list[int]] = {}

    async def run(self) -> NoReturn:
        """It counts its looks, so time stands still on a suspended host."""
        rest, has_warned = (0.0,) * len(self._assignment.ranks), False
        while True:
            # A sick driver may never answer.
            resting = await in_daemon_thread(self._resting)
            if isinstance(resting, str) and not has_warned:
                has_warned = True
                self._say(f"warning: --hang-timeout auto ends nothing while it can't see {resting}")
            found = () if isinstance(resting, str) else resting
            now = tuple(
                seconds + _LOOK_SECONDS if n in found and not self.requests[n] else 0.0
                for n, seconds in enumerate(rest)
            )
            if now != rest:
                self._emit(WorkersRested(rest := now))

    def _resting(self) -> Collection[int] | str:
        """The local ranks that rest from the last look to the next, or what can't be seen."""
        dialling, pids = self._wait_for_look(), dict(self.pids)
        try:
            sockets = {each.inode: each for each in tcp_sockets()}
            children = _children()
            families = {n: _family(pid, children) for n, pid in pids.items()}
            uses = {n: _use(each, sockets, self._our_threads) for n, each in families.items()}
        except (OSError, psutil.Error) as error:
            self._uses, self._watched = {}, {}
            return f"what the workers use: {error}"
        earlier, self._uses = self._uses, uses
        resting = [n for n, use in uses.items() if n in earlier and use.is_rest_since(earlier[n])]
        self._watched = {n: families[n] for n in resting}
        resting = [n for n in resting if n not in dialling]
        if not resting or not (ours := self._assignment).accelerators:
            return resting
        if (busy := self._inventory.busy()) is None:
            return "whether the GPUs are at work"
        devices = {n: devices_of_worker(ours.mode, n, ours.devices) for n in resting}
        return [n for n in resting if not any(ours.accelerators[d] in busy for d in devices[n])]

    def _wait_for_look(self) -> set[int]:
        """Returns the ranks whose sockets have changed, since one may not last until a look."""
        seen = defaultdict(set)
        for _ in range(glances := _GLANCES if self._watched else 1):
            time.sleep(_LOOK_SECONDS / glances)
            for n, family in self._watched.items():
                seen[n].add(frozenset(each for pid in family for each in _sockets(pid).values()))
        return {n for n, its in seen.items() if len(its) > 1}


def _sockets(pid: int) -> dict[int, int]:
    """Their inodes, by descriptor."""
    files = linux.open_files(pid).items()
    return {fd: int(name[8:-1]) for fd, name in files if name.startswith("socket:[")}


def _children() -> dict[int, list[int]]:
    """By parent and by session, since an orphan is still in the session that its worker leads."""
    children = defaultdict(list)
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            # The kernel's threads have no session, and a large host has thousands of them.
            if session := os.getsid(pid := process.pid):
                for elder in {process.as_dict(["ppid"])["ppid"], session} - {pid}:
                    children[elder].append(pid)
    return children


def _family(pid: int, children: Mapping[int, list[int]]) -> list[int]:
    family = [pid]
    for member in family:
        family += [each for each in children.get(member, ()) if each not in family]
    return family


def _use(pids: list[int], sockets: Mapping[int, TcpSocket], our_threads: Mapping[int, int]) -> _Use:
    cpu_seconds, file_bytes, is_held_up, its = 0.0, 0, False, list[TcpSocket]()
    wake_ups: dict[int, int] = {}
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            cpu_seconds += sum(process.cpu_times()[:4])
            if (status := process.status()) != psutil.STATUS_ZOMBIE:
                files = process.io_counters()
                file_bytes += files.read_chars + files.write_chars + files.read_bytes
            if ours := our_threads.get(pid):
                our_seconds, our_bytes = linux.use_of_thread(pid, ours)
                cpu_seconds, file_bytes = cpu_seconds - our_seconds, file_bytes - our_bytes
            is_held_up |= status in _AT_WORK or linux.waits_for_disk(pid)
            inodes = _sockets(pid)
            its += filter(None, map(sockets.get, inodes.values()))
            others = {fd for fd, inode in inodes.items() if fd > 2 and inode not in sockets}
            wake_ups |= linux.wake_ups_on(pid, others)
    is_held_up |= any(each.is_retrying for each in its)
    moved = {each.inode: each.moved for each in its}
    return _Use(cpu_seconds, file_bytes, moved, wake_ups, is_held_up)

"""The parent of one generation's processes on one host.

It is a process apart from the agent so that it is still there to clean up when the agent has been
killed. The end of its channel, for whatever reason, is its order to do so.

A keeper may be made before its generation, to be the parent of the standbys that will become its
workers.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import socket
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn

from meshcoord_agent.processes import channel, linux, messages

# In place of a local rank, for a TCPStore that is made ahead.
_STORE = -1


class _Standby(NamedTuple):
    pid: int
    # A copy of the agent's end of its channel.
    channel: socket.socket


class Keeper:
    def __init__(self, agent: socket.socket, why_stale: Callable[[], str | None]) -> None:
        """`why_stale` says what has changed on disk since the template's imports."""
        self._agent = agent
        self._why_stale = why_stale
        self._standbys: dict[int, _Standby] = {}
        # Local ranks by pid.
        self._workers: dict[int, int] = {}
        self._store: int | None = None
        # Each worker leads a process group, which may outlast it if it was a wrapper.
        self._groups: set[int] = set()
        self._watches_leftovers = False
        self._woken, self._wake = socket.socketpair()

    def run(self) -> tuple[messages.Spawn, list[int]]:
        """Serve the agent. Returns only in a new child, with the request that made it."""
        linux.set_title(["meshcoord next keeper"])
        linux.adopt_orphans()
        self._wake.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
        channel.send(self._agent, messages.Forked(os.getpid()))

        with selectors.PollSelector() as selector:
            selector.register(self._agent, selectors.EVENT_READ)
            selector.register(self._woken, selectors.EVENT_READ)
            while True:
                if any(key.fileobj is self._woken for key, _ in selector.select()):
                    self._woken.recv(4096)
                    self._reap()
                    continue
                request, fds = channel.receive(self._agent)
                if request is None:
                    self._clean_up()
                if self._obey(request, fds):
                    assert isinstance(request, messages.Spawn)
                    return request, fds
                for fd in fds:
                    os.close(fd)

    def _obey(self, request: messages.Message, fds: list[int]) -> bool:
        """Carry out one request. Returns True in a new child."""
        match request:
            case messages.SignalGroup(leader, signum):
                self._signal(signum, [leader])
            case messages.WatchLeftovers():
                self._watches_leftovers = True
                self._reap()
            case messages.Detach():
                self._detach()
            case messages.CheckTemplate(files):
                linux.set_title(["meshcoord keeper"])
                channel.send(self._agent, messages.Checked(self._why_stale() if files else None))
            case messages.DiscardStandby(local_rank):
                self._discard(local_rank)
            case messages.StartStandby(local_rank):
                return self._start_standby(local_rank, socket.socket(fileno=fds.pop()))
            case messages.StartStoreAhead():
                return self._start_standby(_STORE, socket.socket(fileno=fds.pop()))
            case messages.StartStore():
                self._store = self._start(_STORE, request, fds)
                return self._store == 0
            case messages.StartWorker():
                return self._start_worker(request, fds)
        return False

    def _start_standby(self, local_rank: int, agents_end: socket.socket) -> bool:
        try:
            pid = self._fork()
        except OSError:
            agents_end.close()  # The agent finds the channel ended, and does without.
            return False
        if pid == 0:
            agents_end.close()
            return True
        self._standbys[local_rank] = _Standby(pid, agents_end)
        return False

    def _discard(self, local_rank: int) -> None:
        if standby := self._standbys.pop(local_rank, None):
            standby.channel.close()
            if not _signalled(-standby.pid, signal.SIGKILL):
                _signalled(standby.pid, signal.SIGKILL)

    def _start_worker(self, request: messages.StartWorker, fds: list[int]) -> bool:
        self._discard(_STORE)  # If this host has the TCPStore, it has been started.
        pid = self._start(request.local_rank, request, fds)
        if pid:
            self._workers[pid] = request.local_rank
            self._groups.add(pid)
            channel.send(self._agent, messages.WorkerStarted(request.local_rank, pid))
        return pid == 0

    def _start(self, local_rank: int, request: messages.Spawn, fds: list[int]) -> int | None:
        """Hand the request to a standby, or fork. If that fails, tell the agent and return None."""
        if standby := self._standbys.pop(local_rank, None):
            with standby.channel:
                channel.send(standby.channel, request, fds)
            return standby.pid
        try:
            return self._fork()
        except OSError as error:
            channel.send(self._agent, messages.ForkFailed(str(error.strerror)))
            return None

    def _fork(self) -> int:
        keeper = os.getpid()
        if (pid := os.fork()) == 0:
            linux.die_with(keeper)
            # In its own session it can still read the terminal, but Ctrl-C doesn't reach it.
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            standbys = (standby.channel for standby in self._standbys.values())
            for ours in (self._agent, self._woken, self._wake, *standbys):
                ours.close()
        return pid

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                self._on_exit(pid, os.waitstatus_to_exitcode(wait_status))
        if self._groups:
            self._groups = {g for g in self._groups if g in self._workers or _signalled(-g, 0)}
            if not self._groups:
                channel.send(self._agent, messages.GroupsEmpty())
        if self._watches_leftovers:
            channel.send(self._agent, messages.Leftovers(sorted(self._leftovers())))

    def _leftovers(self) -> set[int]:
        return linux.children() - {self._store, *(each.pid for each in self._standbys.values())}

    def _on_exit(self, pid: int, status: int) -> None:
        if pid in self._workers:
            channel.send(self._agent, messages.WorkerExited(self._workers.pop(pid), status))
        elif pid == self._store:
            self._store = None
            channel.send(self._agent, messages.StoreExited())
        for local_rank, standby in list(self._standbys.items()):
            if standby.pid == pid:
                self._standbys.pop(local_rank).channel.close()

    def _signal(self, signum: int, leaders: Iterable[int]) -> None:
        for leader in self._groups.intersection(leaders):
            # A worker that was forked a moment ago may not lead its group yet.
            if not _signalled(-leader, signum) and leader in self._workers:
                _signalled(leader, signum)

    def _detach(self) -> NoReturn:
        linux.reap(linux.kill_children(spare=self._leftovers()))
        self._store, self._watches_leftovers = None, False
        self._groups.clear()
        self._reap()
        if not (left := sorted(linux.children())):
            self._clean_up()
        channel.send(self._agent, messages.Detached(left))
        # Otherwise they would become the agent's, which kills all of its own as it exits.
        channel.discard_until_closed(self._agent)
        os._exit(0)

    def _clean_up(self) -> NoReturn:
        self._signal(signal.SIGKILL, self._groups)
        # The store is usually our last child. Once it has gone, /proc needs no search.
        if self._store and _signalled(self._store, signal.SIGKILL):
            linux.reap([self._store])
        linux.kill_descendants()
        channel.send(self._agent, messages.CleanedUp())
        os._exit(0)


def _signalled(target: int, signum: int) -> bool:
    try:
        os.kill(target, signum)
    except (ProcessLookupError, PermissionError):
        return False
    return True

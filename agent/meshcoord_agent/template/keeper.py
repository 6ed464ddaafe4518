"""The parent of one generation's processes on one host.

It is a process apart from the agent so that it is still there to clean up when the agent has been
killed. The end of its channel, for whatever reason, is its order to do so.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import socket
from collections.abc import Iterable

from meshcoord_agent.template import channel, linux
from meshcoord_agent.template.channel import Message

STORE = "store"


class Keeper:
    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self._children: dict[int, int | str] = {}
        # Each worker leads a process group, which may outlast it if it was a wrapper.
        self._groups: set[int] = set()
        self._woken, self._wake = socket.socketpair()

    def run(self) -> tuple[Message, list[int]]:
        """Returns only in a new child, with the request that it is to carry out."""
        linux.set_title(["meshcoord keeper"])
        linux.adopt_orphans()
        self._wake.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
        channel.send(self._agent, {"event": "ready", "pid": os.getpid()})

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
                elif "signal" in request:
                    self._signal(request["signal"], request["leaders"])
                elif self._fork(request["child"], fds):
                    return request, fds

    def _fork(self, child: int | str, fds: list[int]) -> bool:
        """True in the child."""
        keeper = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            channel.send(self._agent, {"event": "failed", "why": f"fork failed: {error.strerror}"})
        else:
            if pid == 0:
                linux.die_with(keeper)
                # In its own session it can still read the terminal, but Ctrl-C doesn't reach it.
                os.setsid()
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for ours in (self._agent, self._woken, self._wake):
                    ours.close()
                return True
            self._children[pid] = child
            if child != STORE:
                self._groups.add(pid)
                channel.send(self._agent, {"event": "started", "child": child, "pid": pid})
        for fd in fds:
            os.close(fd)
        return False

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if (child := self._children.pop(reaped[0], None)) is not None:
                    code = os.waitstatus_to_exitcode(reaped[1])
                    channel.send(self._agent, {"event": "exited", "child": child, "code": code})
        if self._groups:
            self._groups = {g for g in self._groups if g in self._children or _signalled(-g, 0)}
            if not self._groups:
                channel.send(self._agent, {"event": "quiet"})

    def _signal(self, signum: int, leaders: Iterable[int]) -> None:
        for leader in self._groups.intersection(leaders):
            # A worker that was forked a moment ago may not lead its group yet.
            if not _signalled(-leader, signum) and leader in self._children:
                _signalled(leader, signum)

    def _clean_up(self) -> None:
        self._signal(signal.SIGKILL, self._groups)
        linux.kill_descendants()
        channel.send(self._agent, {"event": "clean"})
        os._exit(0)


def _signalled(target: int, signum: int) -> bool:
    try:
        os.kill(target, signum)
    except (ProcessLookupError, PermissionError):
        return False
    return True

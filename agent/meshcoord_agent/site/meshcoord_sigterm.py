"""Tells the agent while this process's SIGTERM handler runs, so that it isn't killed in a save.

Like `meshcoord_stacks`, it runs in any Python, and imports only modules that are built in.
"""

import _signal  # type: ignore[import-not-found]
import atexit
import os

# What we write to the agent. No stack has these bytes.
HANDLER_BEGAN, HANDLER_RETURNED, EXITING = b"\1", b"\2", b"\3"


class Notifier:
    """A connection from `meshcoord_stacks.dial`, for as long as it is this process's."""

    def __init__(self, fd: int) -> None:
        self.fd, self._identity, self._pid = fd, os.fstat(fd), os.getpid()

    def is_open(self) -> bool:
        """The script may have closed it, and opened a file that got its number."""
        try:
            return os.getpid() == self._pid and os.path.samestat(os.fstat(self.fd), self._identity)
        except OSError:
            return False

    def send(self, news: bytes) -> None:
        try:
            while news and self.is_open():
                news = news[os.write(self.fd, news) :]
        except OSError:
            pass  # Nothing that the script does depends on this.

    def receive(self) -> bytes:
        """What the agent has sent. It is empty once the connection has ended."""
        try:
            return os.read(self.fd, 2**16) if self.is_open() else b""
        except OSError:
            return b""


class _Watched:
    """A handler that says when it begins and returns. If it raises, the script is unwinding."""

    def __init__(self, handler: object, agent: Notifier) -> None:
        self.handler = handler
        self._agent = agent
        self._depth = 0

    def __call__(self, signum: int, frame: object) -> None:
        atexit.register(self._agent.send, EXITING)
        self._agent.send(HANDLER_BEGAN)
        self._depth += 1  # A second SIGTERM runs the handler inside itself.
        self.handler(signum, frame)  # type: ignore[operator]
        self._depth -= 1
        if not self._depth:
            self._agent.send(HANDLER_RETURNED)


def watch(agent: Notifier) -> None:
    """Wrap the private functions behind `signal.signal` and `getsignal`. The script can't tell."""
    install, look_up = _signal.signal, _signal.getsignal

    def unwrapped(handler: object) -> object:
        return handler.handler if isinstance(handler, _Watched) else handler

    def signal(signum: int, handler: object) -> object:
        is_watched = signum == _signal.SIGTERM and callable(handler)
        return unwrapped(install(signum, _Watched(handler, agent) if is_watched else handler))

    _signal.signal, _signal.getsignal = signal, lambda signum: unwrapped(look_up(signum))

"""Sees a SIGTERM handler installed, and tells the agent while it runs, so that no save is cut."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit

from meshcoord_hooks.features import SIGTERM_HANDLERS
from meshcoord_hooks.hints import Any, Callable
from meshcoord_hooks.link import news

# Each is called with every handler that is installed.
observers: list[Callable[[object], None]] = []


class _Watched:
    """A handler that says when it begins and returns. If it raises, the script is unwinding."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler
        self._depth = 0

    def __call__(self, signum: int, frame: object) -> None:
        atexit.register(news.send, handler="IDLE")
        news.send(handler="RUNNING")
        self._depth += 1  # A second SIGTERM runs the handler inside itself.
        self.handler(signum, frame)
        self._depth -= 1
        # An event loop's handler only wakes the loop, whose callbacks and tasks do the work.
        is_loops = str(getattr(self.handler, "__module__", "")).startswith(("asyncio.", "uvloop."))
        if not (self._depth or is_loops):
            news.send(handler="RETURNED")


def watch(signals: Any) -> None:
    """Wrap the private functions behind `signal.signal` and `getsignal`. The script can't tell."""
    install, look_up = signals.signal, signals.getsignal

    def unwrapped(handler: object) -> object:
        return handler.handler if isinstance(handler, _Watched) else handler

    def signal(signum: int, handler: object) -> object:
        if signum != _signal.SIGTERM:
            return install(signum, handler)
        previous = install(signum, _Watched(handler) if callable(handler) else handler)
        for observer in observers:
            observer(handler)
        return unwrapped(previous)

    SIGTERM_HANDLERS.replace(signals, "signal", signal)
    SIGTERM_HANDLERS.replace(signals, "getsignal", lambda signum: unwrapped(look_up(signum)))


def catches(pid: int, signum: int) -> bool:
    """Whether a process has a handler for this signal."""
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            caught = file.read().partition(b"\nSigCgt:")[2].split()[0]
    except (OSError, IndexError):
        return False
    return bool(int(caught, 16) >> (signum - 1) & 1)

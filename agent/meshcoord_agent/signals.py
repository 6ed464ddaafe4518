"""The agent's signal handlers. No other module installs one."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Iterable

from meshcoord_protocol.errors import exit_code_for_signal

# These are passed on to the workers, and end nothing.
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)

Handler = Callable[[signal.Signals], None]


def set_up_for_launch() -> None:
    """Install the handlers for the time before there is an event loop."""
    # A shell starts background jobs with SIGINT ignored, and our workers would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if os.getpid() == 1:  # A container's first process gets only the signals that it handles.
        signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(exit_code_for_signal(signum)))
    # There are no workers yet to pass these on to.
    for signum in _FORWARDED:
        signal.signal(signum, lambda *_: None)


def handle_in_loop(
    ending: Iterable[signal.Signals], leave: Handler, forward: Handler, resize: Callable[[], None]
) -> None:
    """Have the running event loop call these: `leave` for each of the `ending` signals."""
    import asyncio  # Not at the top, where `meshrun --help` would pay for it.

    loop = asyncio.get_running_loop()
    for signum in _FORWARDED:
        loop.add_signal_handler(signum, forward, signum)
    loop.add_signal_handler(signal.SIGWINCH, resize)
    for signum in ending:
        under_nohup = signum is signal.SIGHUP and signal.getsignal(signum) is signal.SIG_IGN
        if not under_nohup:
            loop.add_signal_handler(signum, leave, signum)


def ignore_sigterm() -> None:
    """Keep a scheduler's second SIGTERM from cutting off the last of the output."""
    import asyncio

    asyncio.get_running_loop().remove_signal_handler(signal.SIGTERM)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

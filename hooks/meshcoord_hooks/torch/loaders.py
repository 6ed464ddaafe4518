"""Keeps a DataLoader's processes alive through a SIGTERM that the script handles.

A scheduler sends SIGTERM to every process. torch's handler ends a loader's process unless its
parent sent the signal, and the parent then raises before it can save.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import os

from meshcoord_hooks.features import LOADERS
from meshcoord_hooks.hints import Any
from meshcoord_hooks.sigterm import catches


def take_over(_: object) -> None:
    """Only a thread that waits for a signal learns who sent it. It inherits our block."""
    import subprocess

    start = subprocess.Popen.__init__

    def start_unblocked(*arguments: Any, **options: Any) -> None:
        mask = _unblock()
        try:
            start(*arguments, **options)
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    LOADERS.undo.append(_unblock)
    _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGTERM])
    _thread.start_new_thread(_await_sigterm, (os.getppid(),))
    # A process that a dataset starts would inherit the block too, and ignore its `terminate()`.
    LOADERS.replace(subprocess.Popen, "__init__", start_unblocked)
    os.register_at_fork(after_in_child=_unblock)


def _await_sigterm(parent: int) -> None:
    while _signal.sigwaitinfo([_signal.SIGTERM]).si_pid != parent:
        if os.getppid() != parent or not catches(parent, _signal.SIGTERM):
            _unblock()
            _signal.raise_signal(_signal.SIGTERM)
    os._exit(0)


def _unblock() -> object:
    return _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGTERM])

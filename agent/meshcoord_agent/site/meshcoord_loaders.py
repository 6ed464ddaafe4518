"""Keeps a DataLoader's forked processes alive through a SIGTERM that the script handles.

A scheduler sends SIGTERM to every process. torch's handler ends a loader's process unless its
parent sent the signal, and the parent then raises before it can save.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import os
import sys

_TORCHS_MODULE = "torch.utils.data._utils.signal_handling"


def protect() -> None:
    os.register_at_fork(after_in_child=_in_child)


def catches(pid: int, signum: int) -> bool:
    """Whether a process has a handler for this signal."""
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            caught = file.read().partition(b"\nSigCgt:")[2].split()[0]
    except (OSError, IndexError):
        return False
    return bool(int(caught, 16) >> (signum - 1) & 1)


def _in_child() -> None:
    """Any child gets the hook, and only a loader's process calls it."""
    module = sys.modules.get(_TORCHS_MODULE)
    set_handlers = getattr(module, "_set_worker_signal_handlers", None)
    if not set_handlers:
        return
    if hasattr(set_handlers, "__wrapped__"):  # We are the child of such a child.
        set_handlers = set_handlers.__wrapped__
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGTERM])

    def set_our_handlers() -> None:
        # Only a thread that waits for a signal learns who sent it.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGTERM])
        set_handlers()
        _thread.start_new_thread(_await_sigterm, (os.getppid(),))
        _unblock_in_subprocesses()

    vars(set_our_handlers)["__wrapped__"] = set_handlers
    vars(module)["_set_worker_signal_handlers"] = set_our_handlers


def _await_sigterm(parent: int) -> None:
    while _signal.sigwaitinfo([_signal.SIGTERM]).si_pid != parent:
        if os.getppid() != parent or not catches(parent, _signal.SIGTERM):
            _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGTERM])
            _signal.raise_signal(_signal.SIGTERM)
    os._exit(0)


def _unblock_in_subprocesses() -> None:
    """A program that a dataset starts would inherit the block, and ignore its `terminate()`."""
    import subprocess

    start = subprocess.Popen.__init__

    def start_unblocked(*arguments: object, **options: object) -> None:
        mask = _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGTERM])
        try:
            start(*arguments, **options)  # type: ignore[call-overload]
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    subprocess.Popen.__init__ = start_unblocked  # type: ignore[method-assign]

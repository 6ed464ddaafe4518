"""Keeps a DataLoader's processes alive through a SIGTERM that the script handles.

A scheduler sends SIGTERM to every process. torch's handler ends a loader's process unless its
parent sent the signal, and the parent then raises before it can save.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import os
import sys

from meshcoord_hooks.features import LOADERS
from meshcoord_hooks.hints import Any
from meshcoord_hooks.sigterm import catches
from meshcoord_hooks.torch.waits import walk

# A new Python runs these before it imports the script, which may start threads.
_IN_LOADER = """
import sys
sys.path.insert(0, {folder!r})
import meshcoord_hooks
del sys.path[0]
from meshcoord_hooks.torch.loaders import take_over
take_over({script})
"""
# It ends by itself when the script does. Its children are as they would have been.
_IN_FORK_SERVER = (
    "import os, signal; usual = signal.signal(15, lambda *_: None); "
    "os.register_at_fork(after_in_child=lambda: signal.signal(15, usual)); "
)
_STARTERS = ("torch.utils.data.dataloader", "torchdata.")

_protected = 0


class _TakeOver:
    def __reduce__(self) -> Any:
        folder = __file__.rsplit(os.sep, 3)[0]
        return exec, (_IN_LOADER.format(folder=folder, script=os.getpid()), {})


def in_fork(*_: object, **__: object) -> Any:
    """Only a loader's process sets torch's handlers."""
    return lambda _: take_over(os.getppid())


def before_spawning(*_: object, **__: object) -> Any:
    """Add to what multiprocessing first sends a new process, if a loader is starting that."""
    modules = (str(frame.f_globals.get("__name__")) for frame in walk(sys._getframe()))
    is_loader = any(module.startswith(_STARTERS) for module in modules)
    return is_loader and (lambda data: data and data.update(meshcoord=_TakeOver()))


def before_starting_python(path: object, arguments: list[Any], *_: object) -> None:
    """Keep the fork server alive too. A loader whose parent has died exits."""
    for index, word in enumerate(arguments):
        if "from multiprocessing.forkserver import main" in str(word):
            arguments[index] = _IN_FORK_SERVER + word


def take_over(script: int) -> None:
    """Only a thread that waits for a signal learns who sent it. Later threads inherit our block."""
    import subprocess

    global _protected
    if _protected == os.getpid():
        return
    _protected = os.getpid()
    start = subprocess.Popen.__init__

    def start_unblocked(*arguments: Any, **options: Any) -> None:
        mask = _unblock()
        try:
            start(*arguments, **options)
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    LOADERS.undo.append(_unblock)
    _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGTERM])
    _thread.start_new_thread(_await_sigterm, (script, os.getppid()))
    # A process that a dataset starts would inherit the block too, and ignore its `terminate()`.
    LOADERS.replace(subprocess.Popen, "__init__", start_unblocked)
    os.register_at_fork(after_in_child=_unblock)


def _await_sigterm(script: int, parent: int) -> None:
    while _signal.sigwaitinfo([_signal.SIGTERM]).si_pid != script:
        if os.getppid() != parent or not catches(script, _signal.SIGTERM):
            _unblock()
            _signal.raise_signal(_signal.SIGTERM)
    os._exit(0)


def _unblock() -> object:
    return _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGTERM])

"""Hooks that make a failed JAX process exit, and not wait five minutes for its peers."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

_EXPLAIN_AFTER_SECONDS = 15

_exit_code = 0
_skipped_jax = False


def watch() -> None:
    """Call this as early as possible: exit handlers run in reverse, and ours should be last."""
    sys.exit = _exit
    atexit.register(_leave_at_once)


def unless_failing(handler: Callable[[], None]) -> None:
    """Run JAX's exit handler only in a process that is ending well."""

    def decide() -> None:
        global _skipped_jax
        if not (_skipped_jax := bool(_code())):
            _explain_a_long_wait()
            handler()

    atexit.register(decide)
    # Before any exit handler, Python joins every thread, and a data loader's may never end.
    join_threads = vars(threading)["_shutdown"]
    # Under the agent's hook, they are waited for only as long as --shutdown-timeout allows.
    is_watched = getattr(join_threads, "__name__", "") == "report_then_join"

    def join_unless_endless() -> None:
        if not _code() or (is_watched and hasattr(sys, "last_value")):
            join_threads()

    vars(threading)["_shutdown"] = join_unless_endless


def _explain_a_long_wait() -> None:
    message = (
        f"meshcoord: rank {os.environ.get('RANK', 0)} has finished, and JAX holds it until all "
        "have. If the others are in a collective, they are waiting for it too."
    )
    timer = threading.Timer(_EXPLAIN_AFTER_SECONDS, print, [message], {"file": sys.stderr})
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # Some Pythons start no thread this late.
        timer.start()


def is_unwinding() -> bool:
    error = sys.exc_info()[1]
    return bool(_as_code(error.code)) if isinstance(error, SystemExit) else error is not None


class _Exit(SystemExit):
    """Exit handlers aren't told the code. But the interpreter reads it just before it runs them,
    and it is the only reader with no Python frame below it."""

    @property
    def code(self) -> Any:
        global _exit_code
        code = self.args[0] if self.args else None
        if sys._getframe().f_back is None:
            _exit_code = _as_code(code)
        return code

    @code.setter
    def code(self, code: Any) -> None:
        self.args = (code,)


def _exit(status: Any = None, /) -> NoReturn:
    # A thread ends quietly only on SystemExit itself.
    kind = _Exit if threading.current_thread() is threading.main_thread() else SystemExit
    raise kind() if status is None else kind(status)


def _as_code(status: object) -> int:
    return status % 256 if isinstance(status, int) else int(status is not None)


def _code() -> int:
    uncaught = getattr(sys, "last_value", None)
    return (
        130 if isinstance(uncaught, KeyboardInterrupt) else _exit_code or int(uncaught is not None)
    )


def _leave_at_once() -> None:
    """Finalizing the interpreter would destroy JAX's client, and that waits for the peers too."""
    if not _skipped_jax:
        return
    for file in [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]:
        with contextlib.suppress(Exception):
            file.flush()
    os._exit(_code())

"""Learns how the script has ended, and tells the agent, since the process may never get to exit.

After an uncaught exception, Python joins threads, runs exit handlers, and then destroys objects.
The first two are the script's own, and worth waiting for. In the last, NCCL and JAX wait for peers.
"""

from __future__ import annotations

import atexit
import builtins
import os
import sys
import threading

from meshcoord_hooks import errors, link, steps
from meshcoord_hooks.features import FAILURES
from meshcoord_hooks.hints import Any

# What has ended the script, from a caller that has seen it. A return counts as SystemExit().
uncaught: BaseException | None = None
# The code with which Python is about to exit.
exit_code = 0
# It has been among the other ranks, and so is no mere helper of a wrapper's.
has_peers = False
# Destroying its objects would block, so a script that has failed exits before that.
must_skip_finalizing = False
# In a warm worker, one that was made after the template froze its own.
scripts_first_object: list[object] | None = None


def watch(threading: Any) -> None:
    """`_shutdown` is the first thing that Python calls once the script has ended."""
    FAILURES.wrap(threading, "_shutdown", _on_script_end)
    atexit.register(lambda: None if exit_code else link.news.send(ended=True))


def watch_sys_exit() -> None:
    """For a script that we don't run ourselves. Exit handlers aren't told the exit code."""

    def code(exit: SystemExit) -> object:
        global uncaught
        # Only the interpreter reads it with no frame below, as it is about to exit.
        if sys._getframe().f_back is None:
            uncaught = exit
        return vars(SystemExit)["code"].__get__(exit)

    def exit(status: object = None, /) -> None:
        # A thread ends quietly only on SystemExit itself.
        is_main = threading.current_thread() is threading.main_thread()
        kind = watched if is_main and (status or hasattr(sys, "last_value")) else SystemExit
        raise kind() if status is None else kind(status)

    members = {
        "code": property(code, vars(SystemExit)["code"].__set__),
        "__reduce__": lambda exit: (SystemExit, exit.args),
        "__module__": "builtins",
    }
    watched = type("SystemExit", (SystemExit,), members)
    exit.__module__, exit.__qualname__ = "sys", "exit"  # So that it can be pickled.
    vars(sys)["exit"] = exit
    if not hasattr(sys, "ps1"):  # An interactive shell has its own.
        vars(builtins).update(exit=lambda code=None: exit(code), quit=lambda code=None: exit(code))


def is_failing() -> bool:
    """Whether the script has failed, or has an exception that may yet end it."""
    return bool(exit_code or errors.exit_code_for(sys.exc_info()[1]))


def _on_script_end() -> Any:
    global exit_code, uncaught
    error, uncaught = _printed_by_python() if uncaught is None else uncaught, None
    if exit_code:
        return None
    exit_code = errors.exit_code_for(error)
    if error is None or not exit_code:
        link.news.send(returned=True, has_peers=_is_rank(), has_trained=steps.so_far() > 0)
    elif type(error) is not KeyboardInterrupt:  # An interrupt is no failure.
        link.news.send(failed=errors.describe(error), has_peers=_is_rank())
        if any(not thread.daemon for thread in threading.enumerate()[1:]):
            flush_files()  # If that thread never ends, we will be killed.
    return _clean_up if exit_code else None


def _is_rank() -> bool:
    dist = sys.modules.get("torch.distributed.distributed_c10d")
    return has_peers or bool(dist and dist.is_initialized())


def _clean_up(_: object) -> None:
    """Run a failed script's exit handlers from here, so that we come after every one of them."""
    atexit._run_exitfuncs()
    link.news.send(cleaned_up=True)
    if must_skip_finalizing:
        flush_files()
        os._exit(exit_code)


def _printed_by_python() -> BaseException | None:
    """The exception that ended the script. Anything may have set `last_value` to another."""
    traceback = getattr(sys, "last_traceback", None)
    if not traceback or (frame := traceback.tb_frame).f_back:
        return None
    from opcode import opname

    operation, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    reraises = opname[operation] in ("RERAISE", "END_FINALLY")
    reraises = reraises or (opname[operation], argument) == ("RAISE_VARARGS", 0)
    has_left_frame = reraises or frame.f_lasti == traceback.tb_lasti
    is_main = frame.f_globals.get("__name__") in ("__main__", "runpy")
    return sys.last_value if is_main and has_left_frame else None


def flush_files() -> None:
    import contextlib
    import gc
    import io

    # It lists no frozen object. A template's are many, and no file of the script's is among them.
    if not any(each is scripts_first_object for each in gc.get_objects()):
        gc.unfreeze()
    for file in [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]:
        with contextlib.suppress(Exception):
            file.flush()

"""Tells the agent as soon as a script has failed, since its process may never get to exit.

After an uncaught exception, Python joins threads, runs exit handlers, and then destroys objects.
The first two are the script's own, and worth waiting for. In the last, NCCL waits for every rank.

It runs in any Python, so it needs nothing of ours.
"""

import atexit
import builtins
import os
import sys
import threading

# What we write to the agent. The first is followed by a line of JSON.
FAILED, CLEANED_UP, ENDED = b"\0", b"\4", b"\5"
_JAX_HOOKS = "meshcoord._runtimes.jax.distributed"
CHECKPOINT_ERRORS = "torch.distributed.checkpoint.api"
# In characters, of one frame or message, and of a whole chain.
_MOST_PART, _MOST_TRACEBACK = 2**16, 2**19
_MOST_CAUSES = 100


class ExitWatch:
    """Make it before anything registers an exit handler, so that ours is the last to run."""

    def __init__(self) -> None:
        # What has ended the script, for a caller that has seen it.
        self.uncaught: BaseException | None = None
        self.has_failed = False
        # It has joined the other ranks, and so is no mere helper of a wrapper's.
        self.has_peers = False
        self._pid = 0
        self._join_threads = vars(threading)["_shutdown"]
        vars(threading)["_shutdown"] = self.report_then_join
        atexit.register(self._after_exit_handlers)

    def report_to(self, agent: object) -> None:
        """Watch this process, and none that it forks. `agent` is a `meshcoord_sigterm.Notifier`."""
        self._send, self._pid = agent.send, os.getpid()  # type: ignore[attr-defined]

    def watch_sys_exit(self) -> None:
        """For a script that we don't run ourselves. Exit handlers aren't told the exit code."""
        watch = self

        def code(exit: SystemExit) -> object:
            # Only the interpreter reads it with no frame below, as it is about to exit.
            if sys._getframe().f_back is None:
                watch.uncaught = exit
            return vars(SystemExit)["code"].__get__(exit)

        def exit(status: object = None, /) -> None:
            # A thread ends quietly only on SystemExit itself.
            if status and threading.current_thread() is threading.main_thread():
                raise watched(status)
            raise SystemExit() if status is None else SystemExit(status)

        members = {
            "code": property(code, vars(SystemExit)["code"].__set__),
            "__reduce__": lambda exit: (SystemExit, exit.args),
            "__module__": "builtins",
        }
        watched = type("SystemExit", (SystemExit,), members)
        exit.__module__, exit.__qualname__ = "sys", "exit"  # So that it can be pickled.
        vars(sys)["exit"] = exit
        vars(builtins).update(exit=lambda code=None: exit(code), quit=lambda code=None: exit(code))

    def is_failing(self) -> bool:
        """Whether the script has failed, or has an exception that may yet end it."""
        error = sys.exc_info()[1]
        return self.has_failed or (error is not None and exit_code_for(error) != 0)

    def report_then_join(self) -> None:
        """The first thing that Python calls once the script has ended."""
        error = _printed_by_python() if self.uncaught is None else self.uncaught
        is_news = os.getpid() == self._pid and not self.has_failed
        if is_news and error is not None and exit_code_for(error):
            self.has_failed = True
            try:
                import json

                has_peers = self.has_peers or _JAX_HOOKS in sys.modules
                self._send(FAILED + json.dumps([has_peers, *_describe(error)]).encode() + b"\n")
                if any(not thread.daemon for thread in threading.enumerate()[1:]):
                    _flush_files()  # If that thread never ends, we will be killed.
            except Exception:
                pass  # The exit itself will tell the agent.
        self.uncaught = error = None
        self._join_threads()

    def _after_exit_handlers(self) -> None:
        if self._pid:
            self._send(CLEANED_UP if self.has_failed else ENDED)


def exit_code_for(error: BaseException) -> int:
    """The code that it would end Python with. An interrupt is no failure, so it has 0."""
    if not isinstance(error, SystemExit):
        return 0 if isinstance(error, KeyboardInterrupt) else 1
    if isinstance(error.code, int):
        return error.code % 256
    return 0 if error.code is None else 1


def keep_root_causes(api: "dict[str, object]") -> None:
    """Have a checkpoint's error keep its root cause, such as a full disk, as a note.

    torch pickles the error for the other ranks, which drops the chain. This is its private API.
    """
    wrap = api.get("_wrap_exception")
    if not callable(wrap):
        return

    def wrap_with_cause(error: BaseException) -> object:
        import traceback

        root = told = traceback.TracebackException.from_exception(error)
        while cause := root.__cause__ or (not root.__suppress_context__ and root.__context__):
            root = cause
        if root is not told:
            note = "Original " + "".join(root.format()).rstrip()
            vars(error).setdefault("__notes__", []).append(note)
        return wrap(error)

    api["_wrap_exception"] = wrap_with_cause


def _printed_by_python() -> BaseException | None:
    """The exception that ended the script. A library may have printed one that ended nothing."""
    outermost = getattr(getattr(sys, "last_traceback", None), "tb_frame", None)
    if not outermost or outermost.f_back:
        return None
    return sys.last_value if outermost.f_globals.get("__name__") in ("__main__", "runpy") else None


def _describe(error: BaseException) -> "list[object]":
    import traceback

    code = exit_code_for(error)
    # Hydra and others print an exception themselves, and then call sys.exit(1).
    if isinstance(error, SystemExit) and error.code == 1:
        error = error.__context__ if isinstance(error.__context__, Exception) else error
    if isinstance(error, SystemExit):
        message = "" if isinstance(error.code, int) else f": {error.code}"
        return [f"code {code}{message}"[:_MOST_PART], code, True, "", False, False]
    parts = traceback.format_exception_only(type(error), error)
    # A SyntaxError begins with its place, indented.
    detail = next(part for part in parts if not part.startswith(" ")).splitlines()[0]
    parts = traceback.format_exception(type(error), error, error.__traceback__)
    told = _both_ends("".join(_both_ends(part, _MOST_PART) for part in parts), _MOST_TRACEBACK)
    causes = [error]
    while causes[-1].__cause__ is not None and len(causes) < _MOST_CAUSES:
        causes.append(causes[-1].__cause__)
    is_permanent = any(getattr(each, "_is_permanent", None) is True for each in causes)
    is_io = any(isinstance(each, (OSError, EOFError)) for each in causes)
    return [detail[:_MOST_PART], code, False, told, is_permanent, is_io]


def _both_ends(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    mark = f"\n  ... {len(text) - most} characters left out\n"
    return text[: most // 2] + mark + text[-most // 2 :]


def _flush_files() -> None:
    import contextlib
    import gc
    import io

    for file in [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]:
        with contextlib.suppress(Exception):
            file.flush()

"""Running the script: as if by `python -u script.py`, or by really running that."""

from __future__ import annotations

import atexit
import builtins
import gc
import os
import runpy
import signal
import site as pythons_site
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType, TracebackType
from typing import NoReturn

from meshcoord_agent.processes import linux
from meshcoord_agent.script.installed import is_library
from meshcoord_agent.warm.statements import compile_with_marks
from meshcoord_hooks import ending, site, startup


def take_streams(fds: list[int]) -> None:
    """Write to the agent's pipes, of which there is one if its stdout and stderr are one file."""
    os.dup2(fds[0], 1)
    os.dup2(fds[-1], 2)
    for fd in fds:
        os.close(fd)


def run_cold(argv: list[str], environment: Mapping[str, str]) -> NoReturn:
    # Python ignores these two, and an ignored signal stays ignored across exec.
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):
        linux.reset_signal(signum)
    try:
        os.execvpe(argv[0], argv, {**environment, **site.on_path(environment)})
    except OSError as error:
        os.write(2, os.fsencode(f"meshrun: can't run {argv[0]}: {error.strerror}\n"))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def set_arguments(argv: list[str]) -> None:
    sys.orig_argv = list(argv)
    sys.argv = ["-m", *argv[4:]] if argv[2:3] == ["-m"] else argv[2:]


def set_up_interpreter(argv: list[str]) -> None:
    """The script gets a `__main__` that no frame of ours holds."""
    set_arguments(argv)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
    atexit.register(_let_template_go)


def begin() -> None:
    """Call it once this process is a worker."""
    for folder in [each for each in sys.path_importer_cache if not is_library(str(each))]:
        del sys.path_importer_cache[folder]  # It may have been made or filled since.
    ending.scripts_first_object = []
    startup.connect()


def run_script(argv: list[str], on_end: Callable[[BaseException | None], None]) -> None:
    """It returns, or raises, into the top of this process.

    So the interpreter itself joins threads, runs exit handlers and chooses the exit code.
    """
    _python, _unbuffered, target, *arguments = argv
    try:
        pythons_site.execsitecustomize()
        if pythons_site.ENABLE_USER_SITE:
            pythons_site.execusercustomize()
        if not getattr(sys.flags, "safe_path", False):
            home = os.getcwd() if target == "-m" else os.path.dirname(os.path.realpath(target))
            sys.path.insert(0, home)
        if target == "-m":
            # What `python -m` itself calls. The public functions use a stand-in __main__.
            runpy._run_module_as_main(arguments[0])  # type: ignore[attr-defined]
        else:
            loader = SourceFileLoader("__main__", os.path.join(os.getcwd(), target))
            main = vars(sys.modules["__main__"])
            main.update(__file__=loader.path, __cached__=None, __loader__=loader)
            exec(compile_with_marks(_read(loader.path, argv), loader.path, is_main=True), main)
    except BaseException as error:
        on_end(error)
        ending.uncaught = error
        if not isinstance(error, SystemExit):
            _hide_our_frames()
        raise
    on_end(None)
    ending.uncaught = SystemExit()


def _read(path: str, argv: list[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        print(f"{argv[0]}: can't open file {path!r}: {error.strerror}", file=sys.stderr)
        raise SystemExit(2) from None


def _let_template_go() -> None:
    """Have Python destroy its objects too, which may hold the script's unflushed files."""
    if not (ending.exit_code and ending.must_skip_finalizing):
        ending.flush_files()  # A collection may close a file before its buffer.
        gc.unfreeze()


def _hide_our_frames() -> None:
    scripts_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, tb: TracebackType | None) -> None:
        while tb and tb.tb_frame.f_globals.get("__package__") != __package__:
            tb = tb.tb_next
        while tb and tb.tb_frame.f_globals.get("__package__") == __package__:
            tb = tb.tb_next
        try:
            scripts_hook(kind, error.with_traceback(tb), tb)
        except SystemExit as exit:
            ending.uncaught = exit  # Python takes its code instead.
            raise

    sys.excepthook = hook

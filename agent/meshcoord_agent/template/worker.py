"""A forked child becomes a worker: as if by `python -u script.py`, or by really running that."""

from __future__ import annotations

import atexit
import builtins
import gc
import os
import runpy
import signal
import site as pythons_site
import sys
import time
from collections.abc import Mapping
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any, NoReturn

from meshcoord_agent.template import linux
from meshcoord_agent.template.import_log import ImportLog
from meshcoord_agent.template.imports.hidden import HiddenModules, Mismatch
from meshcoord_agent.template.imports.sources import Sources, may_hold
from meshcoord_agent.template.imports.tracing import origins
from meshcoord_hooks import ending, site, startup

_SIGNS_OF_PEERS = ("socket:", "/memfd:meshcoord", "/dev/shm/")
# After this long, a preload that was only our idea is no reason to throw a worker's work away.
_WORTH_KEEPING_SECONDS = 30.0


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


class WarmWorker:
    """A forked process that runs the script as `python script.py` would.

    `run` returns, or raises, into the top of this process. So the interpreter itself joins threads,
    runs atexit handlers, flushes files and chooses the exit code.
    """

    def __init__(self, argv: list[str], hidden: HiddenModules, loaded_at_start: set[str]) -> None:
        self._argv = argv
        self._hidden = hidden
        self._loaded_at_start = loaded_at_start
        self._path = list(sys.path)
        self._has_run_a_line = False

    def set_up_interpreter(self) -> None:
        """What Python does with its command line. A standby's imports must find it done."""
        _python, _unbuffered, target, *arguments = self._argv
        sys.orig_argv = list(self._argv)
        sys.argv = ["-m", *arguments[1:]] if target == "-m" else [target, *arguments]
        if not getattr(sys.flags, "safe_path", False):
            home = os.getcwd() if target == "-m" else os.path.dirname(os.path.realpath(target))
            sys.path.insert(0, home)
        # The module itself stays, as preloaded libraries hold on to it.
        main = vars(sys.modules["__main__"])
        main.clear()
        main.update(vars(ModuleType("__main__")), __builtins__=builtins, __annotations__={})
        main.update(__loader__=BuiltinImporter)
        if target != "-m":
            path = os.path.join(os.getcwd(), target)
            loader = SourceFileLoader("__main__", path)
            main.update(__file__=path, __cached__=None, __loader__=loader)

    def run(self, import_log: int | None) -> None:
        self._began = time.monotonic()
        self._pid = os.getpid()
        self._environment = dict(os.environ)
        self._directory = os.getcwd()
        self._cpus = os.sched_getaffinity(0)
        startup.connect()
        ending.scripts_first_object = []
        atexit.register(self._let_template_go)
        self._open_at_start = linux.open_files()
        linux.set_title(self._argv)
        for entry in sys.path:
            # Python remembers the folders that didn't exist.
            if entry in sys.path_importer_cache and not sys.path_importer_cache[entry]:
                del sys.path_importer_cache[entry]

        log = [] if import_log is None else [ImportLog(import_log, self._hidden)]
        self._hidden.writes.clear()
        self._hidden.on_mismatch = self._start_again
        self._check_shadows()
        self._hidden.start_script()
        sys.meta_path[:0] = log
        self._has_run_a_line = True
        self._run_startup_modules()

        _python, _unbuffered, target, *arguments = self._argv
        try:
            if target == "-m":
                # What `python -m` itself calls. The public functions use a stand-in __main__.
                runpy._run_module_as_main(arguments[0])  # type: ignore[attr-defined]
            else:
                self._run_file(vars(sys.modules["__main__"]))
            ending.uncaught = SystemExit()
        except BaseException as error:
            ending.uncaught = error
            if not isinstance(error, SystemExit):
                _hide_our_frames()
            raise
        finally:
            self._hidden.on_mismatch = None

    def _let_template_go(self) -> None:
        """Have Python destroy its objects too, which may hold the script's unflushed files."""
        if ending.exit_code and ending.must_skip_finalizing:
            return
        ending.flush_files()  # A collection may close a file before its buffer.
        sys.modules.update(self._hidden.loaded())
        gc.unfreeze()

    def _check_shadows(self) -> None:
        """The script's own folder may hold a namesake of a module that we have loaded."""
        for home in set(sys.path) - set(self._path):
            namesakes = may_hold(home, sys.modules.keys()) - self._loaded_at_start
            if file := Sources({}, origins(namesakes, self._hidden)).shadow([home], sys.path):
                self._go_cold("", f"{file} hides a module that is already loaded")

    def _run_startup_modules(self) -> None:
        """Python runs them before it puts the script's folder on the path."""
        home = [] if getattr(sys.flags, "safe_path", False) else [sys.path.pop(0)]
        pythons_site.execsitecustomize()
        if pythons_site.ENABLE_USER_SITE:
            pythons_site.execusercustomize()
        sys.path[:0] = home

    def _run_file(self, main: dict[str, Any]) -> None:
        path = main["__file__"]
        try:
            with open(path, "rb") as file:
                source = file.read()
        except OSError:
            run_cold(self._argv, self._environment)  # Let Python say so, in its own words.
        exec(compile(source, path, "exec", dont_inherit=True), main)

    def _start_again(self, mismatch: Mismatch) -> None:
        module, reason = mismatch.item.wanted, mismatch.reason
        if not self._has_run_a_line:
            self._go_cold(module, reason)
        if os.getpid() != self._pid:
            late = f"{reason}, too late for a child that it had forked"
            self._tell_agent(module, late)
            return
        if mismatch.item.is_optional and time.monotonic() - self._began > _WORTH_KEEPING_SECONDS:
            late = f"{reason}, too late: this generation goes on as if it hadn't"
            self._tell_agent(module, late)
            return
        opened = set(linux.open_files().values()) - set(self._open_at_start.values())
        if not any(file.startswith(_SIGNS_OF_PEERS) for file in opened):
            self._go_cold(module, f"{reason}, so the script's lines up to there run again")
        # Our peers know us by now, so all must begin again.
        self._tell_agent(module, f"{reason}, so the workers start again", needs_restart=True)
        os._exit(1)

    def _go_cold(self, module: str, reason: str) -> NoReturn:
        self._tell_agent(module, reason)
        os.chdir(self._directory)
        os.sched_setaffinity(0, self._cpus)
        run_cold(self._argv, self._environment)

    def _tell_agent(self, module: str, reason: str, needs_restart: bool = False) -> None:
        """The protocol is imported only now, so that a script finds it unloaded."""
        self._hidden.on_mismatch = None
        scripts_path, sys.path[:] = sys.path[:], self._path
        try:
            from meshcoord._agent_link import AgentLink
            from meshcoord_protocol.worker import WentCold

            if agent := AgentLink.find(self._environment):
                agent.ask(WentCold(module, reason, needs_restart))
        except Exception:
            pass  # Nothing that the script does depends on the agent's hearing this.
        finally:
            sys.path[:] = scripts_path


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

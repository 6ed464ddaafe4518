"""A standby: a process that runs the rest of the opening for one rank, and becomes its worker.

It runs beside a job that is training. Its tracer stops whatever would reach outside the process.
What needs no system call is watched here: variables, stopwatches, and threads.
"""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Collection
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import BuiltinFunctionType, FrameType
from typing import Any

from meshcoord_agent.processes import channel, linux, messages
from meshcoord_agent.warm.files import Change
from meshcoord_agent.warm.known import PROBE_NAMES, is_known, is_probe
from meshcoord_agent.warm.opening import Opening, Pause
from meshcoord_agent.warm.system_calls import Note, tell_tracer
from meshcoord_agent.warm.tracer import SIGNALS, Tracer

_OOM_SCORE = Path("/proc/self/oom_score_adj")
_KILL_ME_FIRST = "1000"
# Whatever computes for this long without an import is no longer importing.
_MOST_CPU_SECONDS = 10
_GIVE_TIMES = ("getatime", "getctime", "getmtime", "getsize", "stat", "lstat")
_CACHE_BYTECODE = vars(SourceFileLoader)["_cache_bytecode"]
# An import is over when one of these returns. A compiled module has only the second.
_IMPORTING = ("<module>", "_load_unlocked")
# These would take the place of our own watch on its calls.
_UNSEEN = ("sys.setprofile", "sys.settrace", "sys.monitoring")


class Standby:
    def __init__(self, agent: socket.socket, opening: Opening, order: messages.StartStandby):
        self.unknown: Collection[str] = order.unknown
        self._agent, self._opening, self._order = agent, opening, order
        self._tracer: Tracer | None = None
        self._has_read = self._was_collecting = self._runs_known = False
        self._temporary_files: list[str] = []
        self._orders = select.poll()
        self._orders.register(agent, select.POLLIN)
        agent.set_inheritable(False)
        # No handler that the opening sets may run before there is a worker.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - SIGNALS.keys())
        linux.set_title(["meshcoord standby", "importing"])
        # The kernel is to kill this process first. Unlike `nice`, any user can undo that.
        self._oom_score = ""
        with contextlib.suppress(OSError):
            self._oom_score = _OOM_SCORE.read_text()
            _OOM_SCORE.write_text(_KILL_ME_FIRST)

    def go_on(self, pause: Pause) -> Pause | None:
        """Get ready to go past the template's pause, or return the reason why not."""
        opening = self._opening
        if pause.is_final:
            return pause
        if why := self._order.limits.get("") or self._order.limits.get(pause.place):
            return pause._replace(why=why)
        if opening.variables.deferred and "RANK" in self.unknown:
            return pause._replace(why="a spare doesn't know its rank")
        opening.variables.settle()
        opening.read_afresh()
        opening.output.hold()
        try:
            self._tracer = Tracer(self._agent, pause.place)
        except OSError as error:
            opening.output.stop_holding()
            return pause._replace(why=f"this system won't let us watch it: {error.strerror}")
        self._has_read = True
        SourceFileLoader._cache_bytecode = lambda *_: None  # type: ignore[attr-defined]
        signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_CPU_SECONDS)
        self._tell_running(_running_file(sys._getframe()))
        sys.setprofile(self._on_call)
        return None

    def on_pause(self) -> None:
        if self._tracer:
            self._was_collecting = gc.isenabled()
            gc.disable()  # A finalizer would run with nobody watching.
            sys.setprofile(None)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            SourceFileLoader._cache_bytecode = _CACHE_BYTECODE  # type: ignore[attr-defined]
            self._opening.files.stamps |= self._tracer.detach()
            self._tracer = None
            for path in self._temporary_files:
                self._opening.files.note(path, self._opening.place)

    def await_turn(self, pause: Pause) -> tuple[messages.StartWorker, list[int]]:
        """Serve the agent until told to become a worker. Returns that order and its files."""
        linux.set_title(["meshcoord standby", "ready"])
        # A limit's reason already says where it arose.
        where = "" if pause.why in self._order.limits.values() else _running_line(sys._getframe())
        why = pause.why and f"{where}: {pause.why}".removeprefix(": ")
        channel.send(self._agent, messages.Paused(why, self._temporary_files))
        with self._agent:
            request, fds = channel.receive(self._agent)
            if isinstance(request, messages.CheckStandby):
                channel.send(self._agent, messages.Checked(*self._change(request) or ()))
                request, fds = channel.receive(self._agent)
        if not isinstance(request, messages.StartWorker):
            os._exit(0)
        with contextlib.suppress(OSError):
            _OOM_SCORE.write_text(self._oom_score)
        # What a scheduler has sent to every process so far was meant for the earlier workers.
        while signal.sigtimedwait(signal.sigpending(), 0):
            pass
        if self._was_collecting:
            gc.enable()
        return request, fds

    def _change(self, worker: messages.CheckStandby) -> Change | None:
        if name := self._opening.variables.conflict(worker.variables):
            return Change(f"its imports read {name}, which has changed")
        if worker.cpus != self._order.cpus:
            return Change("the worker has other CPUs")
        return self._opening.files.change() if self._has_read else None

    # Its rules for the opening.

    def needs_marks(self, file: str) -> bool:
        return False

    def on_place(self, place: str, file: str, is_statement: bool) -> str | None:
        if why := self._order.limits.get(place):
            return why
        if self._orders.poll(0):
            return "it is needed"
        tell_tracer(Note.PLACE, place)
        if not (file.endswith(".so") and is_known(file)):  # We might never see that one end.
            self._tell_running(file)
        signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_CPU_SECONDS)
        return self._on_compiled_code(file) if file.endswith(".so") else None

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> str | None:
        match event, arguments:
            case "tempfile.mkdtemp" | "tempfile.mkstemp", [str(path)] if self._is_temporary(path):
                self._temporary_files.append(path)
                tell_tracer(Note.OWN, path)
            case "_thread.start_new_thread" | "_thread.start_joinable_thread", _:
                return "it starts a thread"
            case "os.listdir" | "os.scandir", [folder] if not isinstance(folder, int):
                tell_tracer(Note.LISTED, os.path.realpath(os.fsdecode(folder or ".")))
            case "ctypes.dlopen", [str(file)] if os.path.isfile(file):
                return self._on_compiled_code(file)
            case "ctypes.dlsym", [_, str(name)] if "env" in name:  # getenv() is no system call.
                return f"it calls {name}"
            case _ if event.startswith(_UNSEEN):
                tell_tracer(Note.REFUSE, f"it calls {event}")
        return None

    def _on_compiled_code(self, file: str) -> str | None:
        """Its getenv() can't be seen, so it is taken to read each variable that it names."""
        if is_known(file):
            return None
        with open(file, "rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as code:
            for name in {*self.unknown, *self._order.variables}:
                if code.find(f"{name}\0".encode()) >= 0:
                    if name in self.unknown:
                        return f"it may read {name}"
                    self._opening.variables.on_read(name)
        return None

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        """Importing Trainer calls this ten million times."""
        name = frame.f_code.co_name
        if event == "return" and name in _IMPORTING:
            self._tell_running(_running_file(frame.f_back))
        elif name in PROBE_NAMES and event in ("call", "return") and is_probe(frame):
            tell_tracer(Note.PROBE if event == "call" else Note.WATCH)
        elif event == "c_call" and not self._runs_known:
            self._on_built_in(function, frame)

    def _on_built_in(self, function: BuiltinFunctionType, frame: FrameType) -> None:
        if function.__name__ == "pthread_sigmask":
            self._opening.pause_for_good("it calls pthread_sigmask")
        elif function.__self__ is time and function.__name__ != "sleep":
            self._opening.pause_for_good("it reads the clock")
        elif function.__name__ in _GIVE_TIMES:
            while frame.f_code.co_name in _GIVE_TIMES and frame.f_back:
                frame = frame.f_back
            if not is_known(frame.f_code.co_filename):
                tell_tracer(Note.TIMES)

    def _tell_running(self, file: str) -> None:
        self._runs_known = is_known(file)
        tell_tracer(Note.KNOWN if self._runs_known else Note.UNKNOWN, file)

    def _is_temporary(self, path: str) -> bool:
        """Whether a known library is making it in the folder for such files."""
        return self._runs_known and os.path.dirname(path) == sys.modules["tempfile"].tempdir


def _running(frame: FrameType | None) -> FrameType | None:
    """The frame of the innermost module that is being imported."""
    while frame and (frame.f_code.co_name != "<module>" or frame.f_code.co_filename[:1] == "<"):
        frame = frame.f_back
    return frame


def _running_file(frame: FrameType | None) -> str:
    return module.f_code.co_filename if (module := _running(frame)) else ""


def _running_line(frame: FrameType | None) -> str:
    return f"{module.f_code.co_filename}:{module.f_lineno}" if (module := _running(frame)) else ""

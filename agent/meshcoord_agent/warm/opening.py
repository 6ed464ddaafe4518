"""The script's opening, as it runs ahead of its worker: what it reads, and where it must pause.

A pause is a call that returns much later, perhaps in a fork. The script then goes on from there.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

from meshcoord_agent.processes.messages import SetUp
from meshcoord_agent.warm import statements
from meshcoord_agent.warm.drivers import DriverGuard
from meshcoord_agent.warm.files import LISTING, Files
from meshcoord_agent.warm.known import is_known
from meshcoord_agent.warm.output import HeldOutput
from meshcoord_agent.warm.variables import Variables

# Audit events that stay within the process. There are hundreds of thousands.
_INTERNAL = frozenset(
    """
    array.__new__ builtins.id code.__new__ compile function.__new__ marshal.dumps marshal.loads
    object.__delattr__ object.__getattr__ object.__setattr__ sys._getframe sys._getframemodulename
    """.split()  # noqa: SIM905
)
_SEARCHERS = ("importlib.", "importlib_metadata", "_frozen_importlib", "pkg_resources")


class Pause(NamedTuple):
    # Empty if the opening is complete.
    why: str
    # The module or the line before which it has paused.
    place: str
    # Only a worker may go past it.
    is_final: bool


class Rules(Protocol):
    """What a template or a standby may do. Each method returns its reason to pause, if any."""

    # The variables whose values it doesn't know.
    unknown: Collection[str]

    def on_place(self, place: str, file: str, is_statement: bool) -> str | None:
        """A module is about to run, or a marked statement."""

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> str | None:
        """Any other audit event."""

    def on_pause(self) -> None: ...

    def needs_marks(self, file: str) -> bool: ...


class Opening:
    def __init__(self, setup: SetUp, on_pause: Callable[[Pause], Rules | None]) -> None:
        """`on_pause` returns the rules under which to go on, or None in a worker."""
        self.files = Files()
        self.variables = Variables(self._before_read)
        self.output = HeldOutput()
        self.drivers = DriverGuard(self.pause_for_good, setup.capability)
        self.place = ""
        self._main = setup.main
        self._on_pause = on_pause
        self._rules: Rules | None = None
        # Our own code is running, and isn't to be watched.
        self._is_ours = False
        self._hook: Any = functools.partial(operator.is_)

    @property
    def is_ahead(self) -> bool:
        return self._rules is not None

    def begin(self, rules: Rules) -> None:
        self._rules = rules
        sys.addaudithook(self._hook)
        self._point_hook_at(self._on_event)
        self.variables.watch()
        self.read_afresh()
        self.output.hold()

        usual, usual_compiler = SourceFileLoader.get_code, SourceFileLoader.source_to_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            is_main = loader.path == self._main
            if type(loader).source_to_code is not usual_compiler:  # As with jaxtyping's hook.
                if is_main:
                    self.pause_for_good("an import hook compiles the script")
            elif self._rules and (is_main or self._rules.needs_marks(loader.path)):
                with contextlib.suppress(SyntaxError, ValueError, OSError):
                    source = loader.get_data(loader.path)
                    return statements.compile_with_marks(source, loader.path, is_main)
            return usual(loader, name)

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]

    def read_afresh(self) -> None:
        """Start a new record of the files that are read."""
        earlier, self.files = self.files, Files()
        sys.meta_path = [self.files, *(each for each in sys.meta_path if each is not earlier)]
        sys.path_importer_cache.clear()

    def stop_watching(self) -> None:
        if self._rules:
            self._rules = None
            self._point_hook_at(operator.is_)
            self.variables.stop_watching()
            self.drivers.stop_guarding()
            # A new list, since an import that has paused may be going through the old.
            sys.meta_path = [each for each in sys.meta_path if each is not self.files]
            del SourceFileLoader.get_code

    def pause_if(self, objection: Callable[[Rules], str | None]) -> None:
        """Return once this is a process whose rules have no objection, or a worker."""
        if self._is_watched():
            with self._ours():
                self._pause_if(objection)

    def pause_for_good(self, why: str = "") -> None:
        """Return only in a worker."""
        with self._ours():
            self._pause(Pause(why, self.place, is_final=True))

    def _pause_if(self, objection: Callable[[Rules], str | None]) -> None:
        while self._rules and (why := objection(self._rules)):
            self._pause(Pause(why, self.place, is_final=False))

    def _pause(self, pause: Pause) -> None:
        if self._rules:
            self._rules.on_pause()
            for entry in sys.path:  # Python doesn't search those that aren't there.
                self.files.note_search(_absolute(entry))
            self.output.stop_holding()
            if rules := self._on_pause(pause):
                self._rules = rules

    def _is_watched(self) -> bool:
        return not self._is_ours and threading.current_thread() is threading.main_thread()

    @contextlib.contextmanager
    def _ours(self) -> Iterator[None]:
        was_ours, self._is_ours = self._is_ours, True
        try:
            yield
        except Exception:
            if self._rules:  # The script must never see an error of ours. The agent does without.
                traceback.print_exc()
                os._exit(1)
            raise
        finally:
            self._is_ours = was_ours

    def _point_hook_at(self, function: Callable[[Any, Any], object]) -> None:
        """An audit hook can't be removed. So in a worker, ours is a built-in that does nothing."""
        self._hook.__setstate__((function, (), {}, None))

    def _before_read(self, name: str | None) -> None:
        if name is None:
            self.pause_if(lambda rules: "it looks through all the variables")
        elif self._rules and name in self._rules.unknown:
            self.pause_if(lambda rules: f"it reads {name}" if name in rules.unknown else None)

    def _before_write(self, name: str, frame: FrameType) -> None:
        """Deferred lines still need a worker's own value, and so does `os.environ` after putenv."""
        if self.variables.deferred or frame.f_globals.get("__name__") != "os":
            self._pause_if(lambda rules: f"it sets {name}" if name in rules.unknown else None)
        self.drivers.on_write(name)
        self.variables.on_write(name)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _INTERNAL or not self._is_watched():
            return
        frame = sys._getframe(1)
        with self._ours():
            match event, arguments:
                case statements.END, _:
                    self.pause_for_good()
                case statements.STATEMENT, _:
                    file = frame.f_code.co_filename
                    self._arrive(f"{file}:{frame.f_lineno}", file, is_statement=True)
                case "exec", [CodeType(co_filename=file)] if os.path.isabs(file):
                    self._arrive(file, file)
                case "import", [_, str(extension), *_]:
                    self._arrive(extension, extension)
                case "exec" | "import", _:
                    pass
                case "os.putenv" | "os.unsetenv", [name, *_]:
                    self._before_write(os.fsdecode(name), frame)
                case "ctypes.dlopen", [str(name)] if "nvidia-ml" in name or "libcuda.so" in name:
                    self.pause_for_good("it starts the GPU driver")
                case _:
                    self._pause_if(lambda rules: rules.on_event(event, arguments))
                    self._note_read(event, arguments, frame)

    def _arrive(self, place: str, file: str, is_statement: bool = False) -> None:
        self.place = place
        self._pause_if(lambda rules: rules.on_place(place, file, is_statement))
        if self._rules:
            self.files.note(file, place)
            self.drivers.guard_what_is_loaded()

    def _note_read(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        match event, arguments:
            case _, [int(), *_]:
                pass
            case "open", [path, _, flags] if flags & os.O_ACCMODE == os.O_RDONLY:
                self.files.note(_absolute(path), self.place)
            case "os.listdir" | "os.scandir", [folder]:
                is_search = str(frame.f_globals.get("__name__")).startswith(_SEARCHERS)
                if is_search and is_known(frame.f_code.co_filename):
                    self.files.note_search(_absolute(folder))
                else:
                    self.files.note(_absolute(folder) + LISTING, self.place)


def _absolute(path: Any) -> str:
    """Unlike `abspath`, it leaves `..`, which may come after a link."""
    return os.path.join(os.getcwd(), os.fsdecode(path or "."))

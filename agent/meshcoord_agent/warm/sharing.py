"""The template's rules. What it runs is shared by all of a host's workers, of every generation."""

from __future__ import annotations

import opcode
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from types import FrameType
from typing import Any

from meshcoord_agent.warm.known import is_known, is_probe
from meshcoord_agent.warm.opening import Opening
from meshcoord_agent.warm.statements import PLAIN, marked_files

# Audit events that change nothing outside the process. A cache's empty folder is let through too.
# A thread that is still there at the pause is a `fork_hazard`.
_HARMLESS = (
    *("ctypes.", "gc.", "glob.", "pathlib.", "pickle.", "sys._", "sys.addaudithook", "_thread."),
    *("os.listdir", "os.scandir", "os.walk", "os.mkdir", "socket.__new__", "socket.gethostname"),
)
_UNKNOWN = "it isn't known to be safe to share"
# The flag of a function's code, which a module's or a class's lacks.
_CO_OPTIMIZED = 1
# Python makes these functions of parts of a statement, which were judged with it.
_INLINE = re.compile(r"<(?!lambda>).*|__annotate__")


class SharingRules:
    def __init__(self, opening: Opening, unknown: Collection[str], preloaded: Sequence[str]):
        """`preloaded` are the files and folders of the libraries that the user has vouched for."""
        self.unknown = unknown
        self._opening, self._preloaded = opening, tuple(preloaded)

    def on_pause(self) -> None:
        sys.setprofile(None)

    def needs_marks(self, file: str) -> bool:
        return not is_known(file) and not self._is_vouched_for(file)

    def on_place(self, place: str, file: str, is_statement: bool) -> str | None:
        if all(_is_importing(each) for each in _stack() if each.f_code.co_filename in marked_files):
            sys.setprofile(None)  # It would slow the import. The next mark sets it again.
        may_run = file in marked_files or not self.needs_marks(file)
        return None if may_run and not is_statement else _UNKNOWN

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> str | None:
        if event == PLAIN:
            sys.setprofile(self._on_call)
            return None
        match event, arguments:
            case "open", [path, _, flags] if flags & os.O_ACCMODE == os.O_RDONLY:
                return None
            case "open", [path, *_] if path == os.devnull:
                return None
            case "socket.bind", [_, (_, 0, *_)]:  # As urllib3 does, to see whether there is IPv6.
                return None
        if event.startswith(_HARMLESS) or any(map(_is_pythons_own, _stack())):
            return None
        return f"it calls {event}"

    def _on_call(self, frame: FrameType, event: str, _: object) -> None:
        """A plain statement can still call a function, such as a module's `__getattr__`."""
        code = frame.f_code
        is_function = code.co_flags & _CO_OPTIMIZED and not _INLINE.fullmatch(code.co_name)
        if event == "call" and code.co_filename in marked_files and is_function:
            self._opening.pause_if(lambda rules: _UNKNOWN if rules is self else None)

    def _is_vouched_for(self, file: str) -> bool:
        files = (file, *(frame.f_code.co_filename for frame in _stack()))
        return bool(self._preloaded) and any(each.startswith(self._preloaded) for each in files)


def _is_importing(frame: FrameType) -> bool:
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_NAME"


def _is_pythons_own(frame: FrameType) -> bool:
    return is_probe(frame) or frame.f_code.co_name == "_cache_bytecode"


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back

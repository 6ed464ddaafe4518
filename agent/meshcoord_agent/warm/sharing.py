"""The template's rules. What it runs is shared by all of a host's workers, of every generation."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterator, Sequence
from types import FrameType
from typing import Any

from meshcoord_agent.warm.known import is_known, is_probe
from meshcoord_agent.warm.statements import marked_files

# Audit events that change nothing outside the process. A cache's empty folder is let through too.
# A thread that is still there at the pause is a `fork_hazard`.
_HARMLESS = (
    *("ctypes.", "gc.", "glob.", "pathlib.", "pickle.", "sys._", "sys.addaudithook", "_thread."),
    *("os.listdir", "os.scandir", "os.walk", "os.mkdir", "socket.__new__", "socket.gethostname"),
)


class SharingRules:
    def __init__(self, unknown: Collection[str], preloaded: Sequence[str]) -> None:
        """`preloaded` are the files and folders of the libraries that the user has vouched for."""
        self.unknown = unknown
        self._preloaded = tuple(preloaded)

    def on_pause(self) -> None:
        pass

    def needs_marks(self, file: str) -> bool:
        return not is_known(file) and not self._is_vouched_for(file)

    def on_place(self, place: str, file: str, is_statement: bool) -> str | None:
        may_run = file in marked_files or not self.needs_marks(file)
        return None if may_run and not is_statement else "it isn't known to be safe to share"

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> str | None:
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

    def _is_vouched_for(self, file: str) -> bool:
        files = (file, *(frame.f_code.co_filename for frame in _stack()))
        return bool(self._preloaded) and any(each.startswith(self._preloaded) for each in files)


def _is_pythons_own(frame: FrameType) -> bool:
    return is_probe(frame) or frame.f_code.co_name == "_cache_bytecode"


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back

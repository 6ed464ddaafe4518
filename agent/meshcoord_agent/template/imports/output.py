"""What an import prints, and the streams that it keeps for printing later.

Both belong to whatever sys.stdout and sys.stderr are when the script imports the module.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TextIO

from meshcoord_agent.template import linux

_DESCRIPTORS = {"stdout": 1, "stderr": 2}
# A standby asks when its own descriptors lead nowhere, so this is settled as the template starts.
_IS_TERMINAL = {name: os.isatty(fd) for name, fd in _DESCRIPTORS.items()}


class _StandInStream:
    """What an import finds as sys.stdout or sys.stderr. It passes everything on to its target."""

    __slots__ = ("__dict__", "_is_terminal", "_target", "_write")

    def __init__(self, target: TextIO, write: Callable[[str], int], is_terminal: bool) -> None:
        self._target, self._write = target, write
        self._is_terminal: Callable[[], bool] = lambda: is_terminal

    def write(self, text: str) -> int:
        return self._write(text)

    def flush(self) -> None:
        self._target.flush()

    def isatty(self) -> bool:
        return self._is_terminal()

    def redirect(self, target: TextIO) -> None:
        self._target, self._write = target, target.write
        self._is_terminal = getattr(target, "isatty", bool)
        # A library may have wrapped a method of the stream, as wandb does `write`.
        for name, wrapper in vars(self).items():
            with contextlib.suppress(AttributeError):
                setattr(target, name, wrapper)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._target.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._target

    def __hash__(self) -> int:
        return hash(self._target)


class Output:
    """One import's. With `hold`, nothing that it prints is shown until `release`."""

    def __init__(self, hold: bool) -> None:
        self._hold = hold
        self._held: list[Callable[[], object]] = []
        self._stand_ins: dict[str, _StandInStream] = {}
        # What the import has put in a stream's place, such as a wrapper around it.
        self._replacements: dict[str, object] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        streams = {name: getattr(sys, name) for name in _DESCRIPTORS}
        for name, stream in streams.items():
            write = partial(self._keep_text, name) if self._hold else stream.write
            self._stand_ins[name] = _StandInStream(stream, write, _IS_TERMINAL[name])
        vars(sys).update(self._stand_ins)
        try:
            with contextlib.ExitStack() as stack:
                if self._hold:
                    stack.enter_context(self._keeping_warnings())
                    for fd in _DESCRIPTORS.values():
                        stack.enter_context(self._keeping_bytes(fd))
                yield
        finally:
            for name, stand_in in self._stand_ins.items():
                if getattr(sys, name) is not stand_in:
                    self._replacements[name] = getattr(sys, name)
            vars(sys).update(streams)

    def release(self) -> None:
        """Act as if the import were happening now."""
        self._hold = False
        for name, stand_in in self._stand_ins.items():
            if (stream := getattr(sys, name)) is not None:
                stand_in.redirect(stream)
                for handler in _log_handlers():
                    if vars(handler).get("stream") is stand_in:
                        handler.stream = stream
        for show in self._held:
            show()
        vars(sys).update(self._replacements)

    def _keep_text(self, stream: str, text: str) -> int:
        self._held.append(lambda: self._stand_ins[stream]._write(text))
        return len(text)

    @contextlib.contextmanager
    def _keeping_warnings(self) -> Iterator[None]:
        """Hold back warnings. They are raised on release, under the script's filters by then."""
        show = warnings.showwarning

        def keep(message: Any, category: Any, file: str, line: int, *rest: Any) -> None:
            if not self._hold:
                show(message, category, file, line, *rest)
                return
            frame = sys._getframe()
            while frame.f_back and frame.f_code.co_filename != file:
                frame = frame.f_back
            module = frame.f_globals.get("__name__")
            self._held.append(
                partial(warnings.warn_explicit, message, category, file, line, module)
            )

        vars(warnings)["showwarning"] = keep
        try:
            yield
        finally:
            if vars(warnings)["showwarning"] is keep:
                warnings.showwarning = show

    @contextlib.contextmanager
    def _keeping_bytes(self, fd: int) -> Iterator[None]:
        """Hold back what compiled code and subprocesses write to the descriptor itself."""
        with open(linux.memory_file(), "rb") as file:
            original = os.dup(fd)
            os.dup2(file.fileno(), fd)
            try:
                yield
            finally:
                os.dup2(original, fd)
                os.close(original)
                file.seek(0)
                if data := file.read():
                    self._held.append(partial(os.write, fd, data))


def _log_handlers() -> list[Any]:
    references = getattr(sys.modules.get("logging"), "_handlerList", ())
    return [handler for reference in references if (handler := reference()) is not None]

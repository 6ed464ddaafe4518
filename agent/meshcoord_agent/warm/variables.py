"""Which environment variables an opening has read or set, and so which a worker may be given."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from meshcoord_agent.warm.known import SCANNERS, is_known

# How Lightning and torchmetrics keep the rank. Nothing else of their imports depends on it.
_KEEPS_RANK = 'rank_zero_only.rank = getattr(rank_zero_only, "rank", '


class Variables:
    def __init__(self, before_read: Callable[[str | None], None]) -> None:
        """`before_read` is given the name, or None for a look through all of them."""
        # As the agent gave them, without any worker's own.
        self.common = dict(os.environ)
        self.may_defer = True
        # The lines that have read the rank too early, each with its module's names.
        self.deferred: list[tuple[str, dict[str, Any]]] = []
        self._before_read = before_read
        self._given: Mapping[str, str] = {}
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._plain = type(os.environ)

    def watch(self) -> None:
        variables = self

        class _Environ(self._plain):  # type: ignore[misc,name-defined]
            def __iter__(self) -> Any:
                if not _is_scanner(sys._getframe(1)):
                    variables._before_read(None)
                return variables._plain.__iter__(self)

            def __repr__(self) -> str:
                variables._before_read(None)
                return str(variables._plain.__repr__(self))

            def __getitem__(self, key: Any) -> object:
                if not _is_scanner(frame := sys._getframe(1)):
                    variables.on_read(os.fsdecode(key), frame)
                return variables._plain.__getitem__(self, key)

        # Changing the class reaches modules that already hold a reference to the mapping.
        os.environ.__class__ = os.environb.__class__ = _Environ

    def stop_watching(self) -> None:
        os.environ.__class__ = os.environb.__class__ = self._plain  # type: ignore[assignment]

    def on_read(self, name: str, frame: FrameType | None = None) -> None:
        if name in self._written or (name.endswith("RANK") and self._defer(frame)):
            return
        self._before_read(name)
        self._read.add(name)

    def on_write(self, name: str) -> None:
        self._written.add(name)

    def conflict(self, variables: Mapping[str, str]) -> str | None:
        """A variable that was read, and that a worker with these of its own would find changed."""
        then, now = self.common | dict(self._given), self.common | dict(variables)
        return min((name for name in self._read if then.get(name) != now.get(name)), default=None)

    def give(self, variables: Mapping[str, str]) -> None:
        """Set a worker's own variables. What the script has set came later, and so stays."""
        for name in {*self._given, *variables} - self._written:
            if (value := variables.get(name, self.common.get(name))) is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._given = variables

    def settle(self) -> None:
        """Run the deferred lines again. A template runs nothing else that could use the rank."""
        self.may_defer, lines, self.deferred = False, self.deferred, []
        for _, names in lines:
            vars(names["rank_zero_only"]).pop("rank", None)
        for line, names in lines:
            exec(line, names)
            self._read |= {"RANK", "LOCAL_RANK"}

    def _defer(self, frame: FrameType | None) -> bool:
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if not (self.may_defer and frame and is_known(frame.f_code.co_filename)):
            return False
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if is_deferred := line.startswith(_KEEPS_RANK) and line.endswith(")\n"):
            self.deferred.append((line, frame.f_globals))
        return is_deferred


def _is_scanner(frame: FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") in ("collections.abc", "os"):
        frame = frame.f_back
    return bool(frame and frame.f_globals.get("__name__") in SCANNERS)

"""A worker's record of the imports that its script makes, from which the agent plans a standby.

Each line is JSON: an `ImportRecord`, or null to say that a long import is still going on.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import sys
import time
from types import FrameType
from typing import TypedDict

from meshcoord_agent.template.imports import origin, state, variables
from meshcoord_agent.template.imports.hidden import HiddenModules

# Out of the way of scripts that count on the low descriptors.
_LOWEST_FD = 201
_HEARTBEAT_SECONDS = 0.5
_MOST_RECORDS = 2000
_UNRECORDED = {*sys.stdlib_module_names, *origin.STARTUP_MODULES}


class ImportRecord(TypedDict):
    module: str
    # Empty for an import of the script's. For one that a library made, the script's import of it.
    within: str
    # What had been set by then, other than by imports.
    settings: dict[str, str | None]
    # The variables that imports had set.
    set_by_imports: list[str]
    # What else had changed, in ways that a standby can't repeat.
    changed: list[str]
    # The entries that sys.path had gained, each with its position.
    path: dict[str, int]


class ImportLog:
    """A finder for `sys.meta_path` that finds nothing. It adds no frame to a traceback."""

    def __init__(self, fd: int, hidden: HiddenModules) -> None:
        self._fd = fd
        with contextlib.suppress(OSError):
            self._fd = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _LOWEST_FD)
            os.close(fd)
        self._file = os.fstat(self._fd)
        self._pid = os.getpid()
        self._hidden = hidden
        self._environment = variables.snapshot()
        self._state = state.snapshot(hidden.get)
        self._path = list(sys.path)
        self._logged: set[str] = set()
        self._looked_for: set[str] = set()
        self._latest = ""
        self._last_line = 0.0

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if os.getpid() != self._pid or len(self._logged) >= _MOST_RECORDS:
            return
        # Some libraries look for a module that isn't there at every step.
        is_new = name not in self._looked_for
        self._looked_for.add(name)
        # Nothing that the script does depends on this.
        with contextlib.suppress(Exception):
            if (within := self._importer(name, sys._getframe(1))) is not None:
                self._logged.add(name)
                self._latest = within or name
                self._write(self._record(name, within))
            elif is_new and time.monotonic() - self._last_line > _HEARTBEAT_SECONDS:
                self._write(None)

    def _importer(self, name: str, frame: FrameType) -> str | None:
        """The record's `within`, or None if this is no import, or one too deep to record."""
        package = origin.package_of(name)
        if package in _UNRECORDED or name in self._logged:
            return None
        search = next(each for each in origin.stack(frame) if each.f_code.co_name == "_find_spec")
        if not search.f_back or search.f_back.f_code.co_name != "_find_and_load_unlocked":
            return None
        outer, within = origin.package_of(self._latest), ""
        for importer in origin.importing_libraries(frame):
            if importer != outer or importer == package:
                return None
            within = self._latest
        return within

    def _record(self, name: str, within: str) -> ImportRecord:
        now = variables.snapshot()
        settings, set_by_imports, changed = {}, [], []
        for variable, value in variables.changes(self._environment, now).items():
            write = self._hidden.writes.get(variable)
            if variable == variables.AFFINITY:
                changed.append(variable)
            elif variable == variables.DIRECTORY or (write and not write.is_part_of_import):
                settings[variable] = value
            else:
                set_by_imports.append(variable)
        for variable, write in list(self._hidden.writes.items()):
            if not write.is_part_of_import and write.value != now.get(variable):
                changed.append(variable)  # With os.putenv, which os.environ doesn't show.
        changed += (n for n, v in state.snapshot(self._hidden.get).items() if v != self._state[n])
        path = {
            e: sys.path.index(e) for e in sys.path if isinstance(e, str) and e not in self._path
        }
        return {
            "module": name,
            "within": within,
            "settings": dict(sorted(settings.items())),
            "set_by_imports": sorted(set_by_imports),
            "changed": changed,
            "path": path,
        }

    def _write(self, record: ImportRecord | None) -> None:
        self._last_line = time.monotonic()
        # The script may have closed it, and opened a file that got its number.
        if os.path.samestat(os.fstat(self._fd), self._file):
            os.write(self._fd, json.dumps(record).encode() + b"\n")

"""The files that an opening has read or looked for, to tell whether it would do the same now."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
import zlib
from collections.abc import Set
from typing import NamedTuple

from meshcoord_agent.script.installed import is_library

MOST_DATA_BYTES = 2**22
# After a folder's name, these stand for the names in it, and for its time of change.
LISTING, TIME = "\0listing", "\0time"
# What libraries read of the machine and of their own process. It moves, and decides nothing.
_IGNORED = re.compile(
    r"/dev/(null|zero|u?random)$|/proc/(cpuinfo|stat)$|/sys/devices/system/(cpu|node)"
    r"|/proc/self(/(auxv|cgroup|cmdline|exe|limits|maps|mountinfo|mounts|stat|status|task.*))?$"
    r"|.*/__pycache__/"
)
_SYSTEMS = re.compile(r"(/usr(/local)?)?/(bin|lib|lib64|share)/|.*\.so(\.[\d.]+)?$")
_MODULE = re.compile(r"([^.]+)(\.pyc?|(\..+)?\.so)?")
# A path's version if it is installed, its stamp, and where in the opening it was first read.
Stamped = tuple[object, object, str]


class Change(NamedTuple):
    why: str
    # Where an opening must pause so as not to read it. Empty if it is code, which seldom changes.
    place: str = ""


def is_ignored(path: str) -> bool:
    return bool(_IGNORED.match(path))


def is_installed(path: str) -> bool:
    return is_library(path) or bool(_SYSTEMS.match(path))


def stamp(path: str) -> object:
    """A value that changes when a file does. A folder's stays while it is the same folder."""
    path, mark, aspect = path.partition("\0")
    try:
        if mark + aspect == LISTING:
            return sorted(set(os.listdir(path)) - {"__pycache__"})
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            return os.readlink(path), stamp(os.path.realpath(path, strict=True) + mark + aspect)
        content = None
        # Times can be coarse, and NFS gives old ones until the file is opened.
        if stat.S_ISREG(status.st_mode) and not is_installed(path):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                content = zlib.crc32(file.read(MOST_DATA_BYTES))
    except (OSError, ValueError):
        return None
    if path.startswith(("/proc/", "/sys/")):
        return status.st_mode, content
    times = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    is_any_folder = stat.S_ISDIR(status.st_mode) and not aspect
    return status.st_ino, status.st_mode, None if is_any_folder else times, content


def _version(path: str) -> tuple[int, int] | None:
    """A quicker sign than its stamp that nothing has changed. A restart waits for thousands."""
    try:
        status = os.stat(path.partition("\0")[0])
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_ctime_ns


class Files:
    """It is a finder for `sys.meta_path` too, which only notes the names that are looked for."""

    def __init__(self) -> None:
        self.stamps: dict[str, Stamped] = {}
        # The folders in which modules were looked for, each with its time and its names.
        self._searched: dict[str, tuple[object, set[str]]] = {}
        self._looked_for: set[str] = set()

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        self._looked_for.add(name.rpartition(".")[2])

    def note(self, path: str, place: str) -> None:
        if path not in self.stamps and not is_ignored(path):
            self.stamps[path] = is_installed(path) and _version(path), stamp(path), place

    def note_search(self, folder: str) -> None:
        """The script's folder is one, and what the job writes there mostly doesn't matter."""
        if folder not in self._searched:
            self._searched[folder] = stamp(folder + TIME), _names_in(folder)

    def change(self) -> Change | None:
        for path, (version, then, place) in self.stamps.items():
            if not (version and version == _version(path)) and stamp(path) != then:
                path = path.partition("\0")[0]
                is_code = is_installed(path) or path.endswith(".py")
                return Change(f"{path} has changed", "" if is_code else place)
        for folder, (time, names) in self._searched.items():
            if not is_installed(folder) or stamp(folder + TIME) != time:
                for name in sorted(names ^ _names_in(folder)):
                    if name.endswith(("-info", ".pth")) or _holds(folder, name, self._looked_for):
                        return Change(f"{os.path.join(folder, name)} has come or gone")
        return None


def namesake_in(folder: str, modules: Set[str]) -> str | None:
    """A file that an import of one of these modules would find there."""
    names = (name for name in sorted(_names_in(folder)) if _holds(folder, name, modules))
    return next((os.path.join(folder, name) for name in names), None)


def _holds(folder: str, name: str, modules: Set[str]) -> bool:
    if not (found := _MODULE.fullmatch(name)) or found[1] not in modules:
        return False
    # A plain folder is a package only if there is no other of that name.
    is_package = os.path.exists(os.path.join(folder, name, "__init__.py"))
    return bool(found[2]) or is_package or name not in sys.modules


def _names_in(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except (OSError, ValueError):
        return set()

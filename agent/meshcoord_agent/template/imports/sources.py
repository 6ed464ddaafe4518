"""The files that an import came from, to tell whether it would come out the same now."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from typing import Any

Stamp = tuple[int, ...] | None
# After a folder's name, it stands for the names in the folder.
LISTING = "/"


def stamp(path: str) -> Stamp:
    """A value that changes when a file does. For a folder, it only says that there is one."""
    try:
        if path.endswith(LISTING):
            return (hash(frozenset(os.listdir(path))),)
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(status.st_mode):
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamps(paths: Iterable[str]) -> dict[str, Stamp]:
    return {path: stamp(path) for path in paths}


def first_changed(files: Mapping[str, Stamp]) -> str | None:
    return next((path for path, then in files.items() if stamp(path) != then), None)


def file_of(namespace: Mapping[str, Any]) -> str | None:
    """A module's file, or the zip file that holds it."""
    file = getattr(namespace.get("__loader__"), "archive", None) or namespace.get("__file__")
    return file if isinstance(file, str) and os.path.isabs(file) else None


def locate(name: str, path: Sequence[str]) -> str | None:
    """The file of a top-level module. A namespace package has none."""
    spec = PathFinder.find_spec(name, path)
    return spec.origin if spec else None


def path_files(path: Iterable[str]) -> dict[str, Stamp]:
    """The .pth files, from which Python builds sys.path as it starts."""
    found: list[str] = []
    for entry in path:
        with contextlib.suppress(OSError):
            found += (f"{entry}/{name}" for name in os.listdir(entry) if name.endswith(".pth"))
    return stamps(found)


def may_hold(entry: str, modules: Set[str]) -> Set[str]:
    """Those of the modules that a folder may have. One listing is quicker than many searches."""
    try:
        return modules & {name.partition(".")[0] for name in os.listdir(entry or ".")}
    except NotADirectoryError:  # A zip file, or a folder in one.
        return modules
    except (OSError, ValueError):
        return set()


def _modified(entry: str) -> int | None:
    try:
        return os.stat(entry or ".").st_mtime_ns
    except OSError:
        return None


@dataclass
class Sources:
    """Make this before the import, and fill it in afterwards."""

    # When each entry of sys.path last gained or lost a file.
    path: dict[str, int | None] = field(default_factory=lambda: {e: _modified(e) for e in sys.path})
    # Each top-level module that was looked for, and where it was found, if anywhere.
    origins: dict[str, str | None] = field(default_factory=dict)
    # Installed files that were read, or looked for in vain.
    code: dict[str, Stamp] = field(default_factory=dict)
    # The same for other files, which the script itself may write.
    data: dict[str, Stamp] = field(default_factory=dict)

    def change(self) -> str | None:
        """What has changed on disk since the import."""
        if file := first_changed(self.code) or first_changed(self.data):
            return f"{file} has changed"
        entries = [entry for entry, then in self.path.items() if _modified(entry) != then]
        for entry in entries:
            sys.path_importer_cache.pop(entry, None)
        if file := self.shadow(entries, list(self.path)):
            return f"{file} is new"
        return None

    def shadow(self, suspects: Collection[str], path: Sequence[str]) -> str | None:
        """A file, in one of these entries of `path`, that the import would now find instead."""
        for entry in suspects:
            for name in sorted(may_hold(entry, self.origins.keys())):
                found = locate(name, [entry])
                if found and found != self.origins[name] and found == locate(name, path):
                    return found
        return None

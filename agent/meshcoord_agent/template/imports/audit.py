"""What a standby's imports do outside the process: which files they read, and what they may not do.

They run beside a job that is training, so one that would disturb it is stopped before it does.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NoReturn

from meshcoord_agent.template.imports.origin import is_library, package_of
from meshcoord_agent.template.imports.sources import LISTING

_NOT_ON_DISK = ("/dev/", "/proc/", "/sys/")
_real_stat = os.stat


class Audit:
    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        # Of the latest import: the files that it read or missed, and the packages that it names.
        self.files: set[str] = set()
        self.names: set[str] = set()
        # Of all the imports. Exit handlers would remove them, but a standby is killed.
        self.temporary_files: list[str] = []
        self._refuse = refuse
        self._created: set[str] = set()
        self._hook: Any = functools.partial(operator.is_)
        sys.addaudithook(self._hook)
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            functions.add(self._noting_stat)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self.files, self.names = set(), set()
        self._point_hook_at(self._on_event)
        vars(os)["stat"] = self._noting_stat  # It has no audit event, and `exists()` calls it.
        try:
            yield
        finally:
            vars(os)["stat"] = _real_stat
            self._point_hook_at(operator.is_)
        self.files = {file for file in self.files if not self._is_own(file)}

    def _noting_stat(self, path: Any, **options: Any) -> os.stat_result:
        if vars(os)["stat"] is not _real_stat:  # A library may have kept this function.
            self._note_file(path)
        return _real_stat(path, **options)

    def _is_own(self, file: str) -> bool:
        return any(f"{file}/".startswith(f"{created}/") for created in self._created)

    def _point_hook_at(self, function: Callable[[Any, Any], object]) -> None:
        """An audit hook can't be removed. So between imports, and for the whole of training, ours
        is a built-in function that does nothing, and runs no Python code."""
        self._hook.__setstate__((function, (), {}, None))

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        match event, arguments:
            case "exec", [CodeType() as code]:
                self._check_is_library(code.co_filename)
                self.names.update(map(package_of, code.co_names))
            case "import", [_, str(extension), *_]:
                self._check_is_library(extension)
            case "open", [path, _, flags]:
                self._on_open(path, flags)
            case "os.remove" | "os.truncate" | "shutil.rmtree", [path, *_]:
                self._check_is_own(path)
            case "os.rename", [source, target, *_]:
                self._check_is_own(source)
                self._check_is_own(target)
                self._created.add(_absolute(target))
            case "os.mkdir", [path, *_] if not os.path.lexists(path):
                self._created.add(_absolute(path))
            case "socket.bind", [_, (_, int(port), *_)] if port:
                self._refuse(f"it listens on port {port}")
            case "socket.connect", [_, address]:
                self._refuse(f"it connects to {address!r}")
            case "os.listdir" | "os.scandir", [folder] if not isinstance(folder, int):
                # What matters of the folders on the path is which modules they have.
                if (folder := _absolute(folder or ".")) not in map(_absolute, sys.path):
                    self._note_file(folder, suffix=LISTING)
            case "tempfile.mkdtemp" | "tempfile.mkstemp", [path]:
                self.temporary_files.append(_absolute(path))

    def _check_is_library(self, file: str) -> None:
        if file.startswith("<") or is_library(file) or self._is_own(_absolute(file)):
            return
        if os.path.isfile(file) or (os.path.isabs(file) and file.endswith(".py")):
            self._refuse(f"it imports {file}, which is your own code")

    def _on_open(self, path: Any, flags: int) -> None:
        if isinstance(path, int):
            return
        if flags & os.O_TRUNC:
            self._check_is_own(path)
        if flags & os.O_CREAT and not os.path.lexists(file := _absolute(path)):
            self._created.add(file)
        elif flags & os.O_ACCMODE == os.O_RDONLY:
            self._note_file(path)

    def _check_is_own(self, path: Any) -> None:
        file = _absolute(path)
        if "__pycache__" in file or file.startswith(_NOT_ON_DISK) or self._is_own(file):
            return
        if os.path.lexists(file):
            self._refuse(f"it overwrites or removes {file}")

    def _note_file(self, path: Any, suffix: str = "") -> None:
        file = _absolute(path)
        if file and not f"{file}/".startswith(_NOT_ON_DISK) and "__pycache__" not in file:
            self.files.add(file + suffix)


def remove_all(temporary_files: Iterable[str]) -> None:
    for path in temporary_files:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.remove(path)


def _absolute(path: Any) -> str:
    """The absolute form of a path. It is empty for a descriptor."""
    return "" if isinstance(path, int) else os.path.abspath(os.fsdecode(path))

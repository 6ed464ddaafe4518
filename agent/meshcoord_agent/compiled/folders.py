"""Compilers' cache folders: reading the files that are finished, and adding others' to them."""

from __future__ import annotations

import contextlib
import fcntl
import getpass
import os
import re
import secrets
import signal
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from meshcoord_protocol.compiled import MOST_FILE_BYTES, CompiledFile

# A compiler may close a file and open it again.
_SETTLING_NANOSECONDS = 2 * 10**9
_UNFINISHED = re.compile(r"(^|/)(locks/|\.|tmp[._])|\.(lock|tmp)$|-atime$")
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def find_folders(environment: Mapping[str, str]) -> dict[str, Path]:
    """By the cache's name, as each library chooses them."""
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    usual = Path(tempfile.gettempdir(), f"torchinductor_{user}")
    tritons_home = environment.get("TRITON_HOME") or os.path.expanduser("~")
    folders = {
        "inductor": environment.get("TORCHINDUCTOR_CACHE_DIR") or usual,
        "triton": environment.get("TRITON_CACHE_DIR") or Path(tritons_home, ".triton/cache"),
    }
    if Path(folders["inductor"]) != usual:
        folders["inductor headers"] = usual / "precompiled_headers"
    if (jaxs := environment.get("JAX_COMPILATION_CACHE_DIR")) and "://" not in jaxs:
        folders["jax"] = jaxs
    return {name: Path(folder).absolute() for name, folder in folders.items()}


class Folder:
    """Its methods may block, and raise OSError. It follows no link below its root."""

    def __init__(self, name: str, root: Path, doubtful: Sequence[range]) -> None:
        """`doubtful` are the times at which a compiler may have been killed while it wrote."""
        self.name, self.root, self._doubtful = name, root, doubtful
        self._stalled: set[tuple[str, int]] = set()

    def finished(self) -> Iterator[tuple[CompiledFile, int]]:
        """Each without its data, and with its size."""
        for folder, _, names in os.walk(self.root):
            for path in (os.path.relpath(os.path.join(folder, name), self.root) for name in names):
                with contextlib.suppress(OSError):
                    if self._is_finished(path, status := os.lstat(self.root / path)):
                        yield CompiledFile(self.name, path, b"", status.st_mtime_ns), status.st_size

    def read(self, path: str) -> CompiledFile | None:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with (
            self._parent_of(path, makes=False) as (parent, name),
            open(os.open(name, flags, dir_fd=parent), "rb") as file,
        ):
            before = os.fstat(file.fileno())
            if not self._is_finished(path, before):
                return None
            if _is_being_written(file.fileno()):  # Its writer has stalled, and may never go on.
                self._stalled.add((path, before.st_mtime_ns))
                return None
            data, after = file.read(), os.fstat(file.fileno())
        if (len(data), after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            return None
        return CompiledFile(self.name, path, data, after.st_mtime_ns, bool(after.st_mode & 0o100))

    def has(self, path: str) -> bool:
        return os.path.lexists(self.root / path)

    def add(self, file: CompiledFile) -> None:
        """It gets its name only when it is whole, and never in place of another."""
        draft, flags = f".{secrets.token_hex(8)}.tmp", os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with self._parent_of(file.path, makes=True) as (parent, name):
            fd = os.open(draft, flags, 0o700 if file.is_executable else 0o600, dir_fd=parent)
            try:
                with open(fd, "wb") as opened:
                    opened.write(file.data)
                os.utime(draft, ns=(file.modified, file.modified), dir_fd=parent)
                with contextlib.suppress(FileExistsError):
                    os.link(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            finally:
                os.unlink(draft, dir_fd=parent)

    def _is_finished(self, path: str, status: os.stat_result) -> bool:
        return (
            stat.S_ISREG(status.st_mode)
            and status.st_uid == os.geteuid()
            and 0 < status.st_size <= MOST_FILE_BYTES
            and status.st_mtime_ns < time.time_ns() - _SETTLING_NANOSECONDS
            and not any(status.st_mtime_ns in times for times in self._doubtful)
            and (path, status.st_mtime_ns) not in self._stalled
            and path.isprintable()
            and not _UNFINISHED.search(path)
        )

    @contextlib.contextmanager
    def _parent_of(self, path: str, makes: bool) -> Iterator[tuple[int, str]]:
        *folders, name = parts = path.split("/")
        if {"", ".", ".."} & set(parts) or not path.isprintable():
            raise PermissionError(f"{path!r} is no path inside a cache")
        if makes:
            self.root.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as opened:
            opened.callback(os.close, fd := os.open(self.root, os.O_RDONLY | os.O_DIRECTORY))
            if os.fstat(fd).st_uid != os.geteuid():
                raise PermissionError(f"{self.root} belongs to another user")
            for folder in folders:
                if makes:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(folder, 0o700, dir_fd=fd)
                opened.callback(os.close, fd := os.open(folder, _FOLDER, dir_fd=fd))
            yield fd, name


def _is_being_written(fd: int) -> bool:
    """The kernel gives no lease on a file that any process has open for writing."""
    # Breaking a lease sends a signal. The usual one would end us, and this one is ignored.
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
    try:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

"""Whether a worker is writing a checkpoint, as its processes' files show. Logs don't count."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from meshcoord_agent.processes import linux

# A save may pause for this long, as between two of its files.
PAUSE_SECONDS = 2.0
# Between two looks. Less than this, beyond what its logs have grown by, is no save.
_LEAST_BYTES = 2**16
_TAIL_BYTES = 1024
_NOT_TEXT = re.compile(rb"[\x00-\x06\x0e-\x1a]")
# These can be written again, and aren't meant to last.
_SCRATCH = ("/memfd:", "/proc/", "/sys/")


class _Output(NamedTuple):
    path: str
    size: int
    age: float
    is_log: bool


class SaveWatch:
    """One worker's. Its methods may block on a disk."""

    def __init__(self) -> None:
        self._written: dict[int, int] = {}
        self._log_sizes: dict[str, int] = {}
        self._steps = 0
        # When it last wrote much, unless it has made a step since.
        self._wrote_at = -PAUSE_SECONDS

    def look(self, pids: Collection[int], steps: int) -> None:
        """Call it every second, so that a save is seen even while it has no file open."""
        earlier, self._written = self._written, {pid: _bytes_written(pid) for pid in pids}
        written = sum(total - earlier.get(pid, total) for pid, total in self._written.items())
        if steps != self._steps:
            self._steps, self._wrote_at = steps, -PAUSE_SECONDS
        elif written >= _LEAST_BYTES:
            sizes = {each.path: each.size for each in _outputs(pids) if each.is_log}
            logged = sum(size - self._log_sizes.get(path, 0) for path, size in sizes.items())
            self._log_sizes = sizes
            # The kernel counts in whole pages, and a log may have grown since it counted.
            if written - 2 * logged >= _LEAST_BYTES:
                self._wrote_at = time.monotonic()

    def is_saving(self, pids: Collection[int], may_pause: bool) -> bool:
        ages = [each.age for each in _outputs(pids) if not each.is_log]
        if ages and any(map(_waits_for_disk, pids)):
            ages = [0.0]  # As in fsync(), which changes no file.
        if (age := min(ages, default=PAUSE_SECONDS)) < PAUSE_SECONDS:
            self._wrote_at = max(self._wrote_at, time.monotonic() - age)
            return True
        return may_pause and time.monotonic() < self._wrote_at + PAUSE_SECONDS


def _outputs(pids: Iterable[int]) -> Iterator[_Output]:
    """The files that they have open for writing. A log is appended to, or is lines of text."""
    for pid in pids:
        for fd, path in linux.open_files(pid).items():
            if path[0] != "/" or path.startswith(_SCRATCH) or path.endswith(" (deleted)"):
                continue
            with contextlib.suppress(OSError):
                info = Path(f"/proc/{pid}/fdinfo/{fd}").read_text()
                flags = int(info.partition("flags:")[2].split()[0], 8)
                link = f"/proc/{pid}/fd/{fd}"
                if flags & os.O_ACCMODE and stat.S_ISREG((status := os.stat(link)).st_mode):
                    is_log = fd <= 2 or flags & os.O_APPEND or _ends_in_lines(link, status.st_size)
                    if status.st_size:
                        age = max(0.0, time.time() - status.st_mtime)
                        yield _Output(path, status.st_size, age, bool(is_log))


def _ends_in_lines(file: str, size: int) -> bool:
    with open(file, "rb") as opened:
        tail = os.pread(opened.fileno(), _TAIL_BYTES, max(0, size - _TAIL_BYTES))
    return b"\n" in tail and not _NOT_TEXT.search(tail)


def _bytes_written(pid: int) -> int:
    """To files on a disk, and not to pipes or sockets."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/io").read_text().partition("\nwrite_bytes:")[2].split()[0])
    return 0


def _waits_for_disk(pid: int) -> bool:
    with contextlib.suppress(OSError):
        threads = Path(f"/proc/{pid}/task").glob("*/stat")
        return any(each.read_bytes().rpartition(b") ")[2].startswith(b"D") for each in threads)
    return False

"""Whether a worker is writing a checkpoint, as its processes' files show. Logs don't count."""

from __future__ import annotations

import contextlib
import operator
import os
import re
import stat
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from meshcoord_agent.processes import linux

# A save may pause for this long, as between two of its files.
PAUSE_SECONDS = 2.0
# In that time a save writes at least this much, beyond what logs have grown by.
_LEAST_BYTES = 2**16
# For a file that is open, it is enough to grow by this share of its size, or these bytes if more.
_LEAST_SHARE, _LEAST_GROWTH = 0.1, 512
# A file of this size may be filled in place, as through mmap.
_LARGE_BYTES = 2**20
_LONGEST_RECORD, _TAIL_BYTES = 4096, 1024
_NOT_TEXT = re.compile(rb"[\x00-\x06\x0e-\x1a]")
_LOGS_NAME = re.compile(r"(\.(log|jsonl|csv|wandb)(\.\w{2,3})?|-wal|-shm|-journal)$")
# These can be written again, and aren't meant to last.
_SCRATCH = ("/memfd:", "/proc/", "/sys/")


class _Output(NamedTuple):
    path: str
    size: int
    age: float
    is_log: bool


class _Writes(NamedTuple):
    # To pipes and sockets too.
    sent: int = 0
    calls: int = 0
    # To disks, in whole pages.
    paged: int = 0

    @property
    def saved(self) -> int:
        """The bytes that may be a save's. A log trickles, and fills its pages."""
        written = min(self.sent, self.paged)
        is_trickle = written < min(_LARGE_BYTES, _LONGEST_RECORD * self.calls)
        return 0 if is_trickle and self.paged < 1.25 * self.sent else written


class SaveWatch:
    """One worker's. Its methods may block on a disk."""

    def __init__(self, our_threads: Mapping[int, int]) -> None:
        """`our_threads` are by process. Their dumps of the flight record are no saves."""
        self._our_threads = our_threads
        self._written: dict[str, _Writes] = {}
        self._log_sizes: dict[str, int] = {}
        # The same two for each helper.
        self._helpers: dict[int, tuple[_Writes, dict[str, int]]] = {}
        self._steps = 0
        # When its main thread last wrote much, unless that has made a step since; and any other.
        self._main_wrote_at = self._wrote_at = -PAUSE_SECONDS
        # For each open file: its size when it last made progress, and when that was.
        self._progress: dict[str, tuple[int, float]] = {}

    def look(self, pids: Collection[int], steps: int, written_by_last_step: int) -> None:
        """Call it every second, so that a save is seen even while it has no file open."""
        mains = [f"{pid}/task/{pid}" for pid in pids]
        ours = [f"{pid}/task/{own}" for pid in pids if (own := self._our_threads.get(pid))]
        everything, main, dumps = map(self._newly_written, (map(str, pids), mains, ours))
        others = (a - b - c for a, b, c in zip(everything, main, dumps, strict=True))
        by_others, by_main = _Writes(*others).saved, main.saved
        if steps != self._steps:
            self._steps, self._main_wrote_at = steps, -PAUSE_SECONDS
            total = max((self._written.get(task, _Writes()).paged for task in mains), default=0)
            by_main = min(main.sent, main.paged, total - written_by_last_step)
        if max(by_others, by_main) < _LEAST_BYTES:
            return
        logged = _newly_logged(_outputs(pids), self._log_sizes)
        if by_others - logged >= _LEAST_BYTES:
            self._wrote_at = time.monotonic()
        elif by_main - logged >= _LEAST_BYTES:
            self._main_wrote_at = time.monotonic()

    def look_at_helpers(self, pids: Collection[int], pythons: Collection[int]) -> None:
        """The same for its other processes, such as forks. One's log hides no other's save."""
        self._helpers = {pid: self._helpers.get(pid, (_Writes(), {})) for pid in pids}
        for pid, (earlier, log_sizes) in list(self._helpers.items()):
            with contextlib.suppress(OSError):
                self._helpers[pid] = (total := _written_by(str(pid))), log_sizes
                excess = _Writes(*map(operator.sub, total, earlier)).saved - _LEAST_BYTES
                if excess < 0:
                    continue
                inherited = {each.path for each in _outputs(pythons)}
                own = (each for each in _outputs([pid]) if each.path not in inherited)
                if excess >= _newly_logged(own, log_sizes):
                    self._wrote_at = time.monotonic()

    def is_saving(self, pids: Collection[int], may_pause: bool) -> bool:
        now, files = time.monotonic(), [each for each in _outputs(pids) if not each.is_log]
        latest = max((self._last_progress(each, now) for each in files), default=-PAUSE_SECONDS)
        if any(each.size >= _LARGE_BYTES for each in files) and any(
            map(linux.waits_for_disk, pids)
        ):
            latest = now  # As in fsync(), which changes no file.
        self._wrote_at = max(self._wrote_at, latest)
        if may_pause:
            latest = max(self._wrote_at, self._main_wrote_at)
        return now < latest + PAUSE_SECONDS

    def _last_progress(self, file: _Output, now: float) -> float:
        size, when = self._progress.get(file.path, (0, -PAUSE_SECONDS))
        enough = min(_LEAST_BYTES, max(_LEAST_GROWTH, _LEAST_SHARE * file.size))
        if abs(file.size - size) >= enough or file.size == size >= _LARGE_BYTES:
            size, when = self._progress[file.path] = file.size, now - file.age
        return when

    def _newly_written(self, tasks: Iterable[str]) -> _Writes:
        """By these processes or threads."""
        written = _Writes()
        for task in tasks:
            with contextlib.suppress(OSError):
                total = _written_by(task)
                new = map(operator.sub, total, self._written.get(task, total))
                written, self._written[task] = _Writes(*map(operator.add, written, new)), total
        return written


def _written_by(task: str) -> _Writes:
    return _Writes(*linux.io_counts(task, "wchar", "syscw", "write_bytes"))


def _newly_logged(outputs: Iterable[_Output], known_sizes: dict[str, int]) -> int:
    """The most bytes that the logs among them can account for. It updates `known_sizes`."""
    sizes = {each.path: each.size for each in outputs if each.is_log}
    grown = sum(size - known_sizes.get(path, 0) for path, size in sizes.items())
    known_sizes.clear()
    known_sizes.update(sizes)
    # The kernel counts in whole pages, and a log may have grown since it counted.
    return 2 * grown


def _outputs(pids: Iterable[int]) -> Iterator[_Output]:
    """The files that they have open for writing."""
    for pid in pids:
        for fd, path in linux.open_files(pid).items():
            if path[0] != "/" or path.startswith(_SCRATCH) or path.endswith(" (deleted)"):
                continue
            with contextlib.suppress(OSError):
                info = Path(f"/proc/{pid}/fdinfo/{fd}").read_text()
                flags = int(info.partition("flags:")[2].split()[0], 8)
                link = f"/proc/{pid}/fd/{fd}"
                if flags & os.O_ACCMODE and stat.S_ISREG((status := os.stat(link)).st_mode):
                    is_log = fd <= 2 or flags & os.O_APPEND or _LOGS_NAME.search(path)
                    is_log = is_log or _reads_as_log(link, status.st_size)
                    age = max(0.0, time.time() - status.st_mtime)
                    yield _Output(path, status.st_size, age, bool(is_log))


def _reads_as_log(file: str, size: int) -> bool:
    """Whether it is a database or lines of text. Indented JSON has lines, but is one document."""
    with open(file, "rb") as opened:
        head = opened.read(16)
        tail = os.pread(opened.fileno(), _TAIL_BYTES, max(0, size - _TAIL_BYTES))
    if head.startswith((b"{\n", b"[\n")) and tail.rstrip().rpartition(b"\n")[2][:1].isspace():
        return False
    has_lines = (b"\n" in tail or b"\r" in tail) and not _NOT_TEXT.search(tail)
    return has_lines or head == b"SQLite format 3\0"

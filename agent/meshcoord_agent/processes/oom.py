"""Whether the kernel has lately killed a process of our cgroup for want of memory."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

# A killed process that holds a GPU can take this long to exit.
_LATELY_SECONDS = 30.0


class OomKills:
    def __init__(self, root: Path = Path("/")) -> None:
        self._file = next((file for file in _candidates(root) if _count(file) is not None), None)
        self._seen = self._read()
        self._latest = -_LATELY_SECONDS

    def lately(self) -> bool:
        """Call this now and then too, so that an old kill isn't taken for a new one."""
        if (count := self._read()) != self._seen:
            self._seen, self._latest = count, time.monotonic()
        return time.monotonic() - self._latest < _LATELY_SECONDS

    def _read(self) -> int | None:
        return _count(self._file) if self._file else None


def kills_whole_group(root: Path = Path("/")) -> bool:
    """Whether the kernel would kill all our processes when one must go, as in Kubernetes."""
    for folder in memory_cgroups(root):
        with contextlib.suppress(OSError):
            if (folder / "memory.oom.group").read_text().strip() == "1":
                return True
    return False


def _candidates(root: Path) -> Iterator[Path]:
    for folder in memory_cgroups(root):
        yield from (folder / "memory.oom_control", folder / "memory.events")


def memory_cgroups(root: Path) -> Iterator[Path]:
    """The folders of our memory cgroup and those above it. A container may see any as its root."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            ours = Path(path.lstrip("/"))
            for group in (ours, *ours.parents):
                if "memory" in controllers.split(","):
                    yield root / "sys/fs/cgroup/memory" / group
                elif not controllers:
                    yield root / "sys/fs/cgroup" / group


def _count(file: Path) -> int | None:
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)$", file.read_text(), re.MULTILINE):
            return int(found[1])
    return None

"""How near this host, and each cgroup that we are in, is to running out of memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from meshcoord_agent.processes.oom import memory_cgroups

# Standbys and snapshots may use only what is free beyond this share of each limit.
_RESERVE = 0.1
_LEAST_RESERVE = 256 * 2**20
# No core takes new memory faster than this, even in huge pages.
_BYTES_A_CORE_SECOND = 8 * 2**30
_LEAST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 1.0
# For cgroup v2 and v1: the files with limits, the one with the usage, and the prefix in the stats.
_LAYOUTS = (
    (("memory.max", "memory.high"), "memory.current", ""),
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
)


class Room(NamedTuple):
    owner: str
    free: int
    limit: int

    def spare(self, reserves: float) -> float:
        """What is free beyond this many reserves."""
        return self.free - reserves * max(_RESERVE * self.limit, _LEAST_RESERVE)

    def __str__(self) -> str:
        return f"{self.owner} has {self.free / 2**30:.1f} of {self.limit / 2**30:.1f} GiB free"


class Memory:
    def __init__(self, root: Path = Path("/")) -> None:
        self._meminfo = root / "proc/meminfo"
        self._cgroups = [
            (folder, layout)
            for folder in memory_cgroups(root)
            for layout in _LAYOUTS
            if (folder / layout[1]).exists()
        ]

    def shortage(self, reserves: float = 1, wanted: int = 0) -> Room | None:
        """The first limit under which `wanted` more bytes would leave fewer reserves free."""
        return next((room for room in self._rooms() if room.spare(reserves) < wanted), None)

    def look(self, reserves: float = 1) -> tuple[Room | None, float]:
        """The shortage, if there is one, and the seconds until the next look is due."""
        spare, room = min((room.spare(reserves), room) for room in self._rooms())
        seconds = spare / (_BYTES_A_CORE_SECOND * (os.cpu_count() or 1))
        pause = min(max(seconds, _LEAST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        return room if spare < 0 else None, pause

    def _rooms(self) -> Iterator[Room]:
        host = _table(self._meminfo)
        total = host["MemTotal:"] * 1024
        yield Room("the host", host["MemAvailable:"] * 1024, total)
        for folder, (limits, usage, prefix) in self._cgroups:
            with contextlib.suppress(OSError):
                texts = [(folder / name).read_text().strip() for name in limits]
                limit = min((int(text) for text in texts if text.isdecimal()), default=total)
                if limit < total:
                    # The kernel drops cached files before it kills anything.
                    stats = _table(folder / "memory.stat")
                    cached = sum(stats.get(f"{prefix}{k}_file", 0) for k in ("active", "inactive"))
                    used = int((folder / usage).read_text()) - cached
                    yield Room("the cgroup", max(limit - used, 0), limit)


def _table(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}

"""A host's caches over one run: JAX's executables in memory, and the folders that it shares."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path

from meshcoord_agent.compiled.folders import Folder
from meshcoord_protocol.compiled import (
    EXECUTABLES,
    CompiledFile,
    CompiledFiles,
    CompileRequest,
    GetCompiled,
    ListCompiled,
)
from meshcoord_protocol.worker import Done

_MOST_BYTES_IN_MEMORY = 2**29
# A folder may hold years of other jobs' files, so only the newest are shared.
_MOST_BYTES_SHARED = 2**32
# How late the agent may see a step.
_STEP_SEEN_SECONDS = 1.0


class Executables:
    """It keeps the first that it gets, since those are what a restart compiles first."""

    def __init__(self) -> None:
        self._files: dict[str, CompiledFile] = {}
        self._size = 0

    def finished(self) -> Iterator[tuple[CompiledFile, int]]:
        for each in list(self._files.values()):
            yield CompiledFile(EXECUTABLES, each.path, b"", time.time_ns()), len(each.data)

    def read(self, path: str) -> CompiledFile | None:
        return self._files.get(path)

    def has(self, path: str) -> bool:
        return path in self._files

    def add(self, file: CompiledFile) -> None:
        if not self.has(file.path) and self._size + len(file.data) <= _MOST_BYTES_IN_MEMORY:
            self._files[file.path] = file
            self._size += len(file.data)


class Caches:
    def __init__(self, folders: Mapping[str, Path]) -> None:
        self._executables = Executables()
        self._doubtful: list[range] = []
        self._started_at = time.time_ns()
        self.by_name: dict[str, Executables | Folder] = {EXECUTABLES: self._executables}
        self.by_name |= {name: Folder(name, root, self._doubtful) for name, root in folders.items()}

    def on_workers_started(self) -> None:
        self._started_at = time.time_ns()

    def on_workers_killed(self, seconds_since_step: float) -> None:
        """What they have written since their last step may have been cut short."""
        now = time.time_ns()
        since = max(self._started_at, now - (seconds_since_step + _STEP_SEEN_SECONDS) * 10**9)
        self._doubtful.append(range(int(since), now + 1))

    def answer_worker(self, request: CompileRequest) -> CompiledFiles | Done:
        match request:
            case ListCompiled():
                return CompiledFiles(tuple(file for file, _ in self._executables.finished()))
            case GetCompiled(_, path):
                return _only(self._executables.read(path))
        self._executables.add(request)
        return Done()

    def answer_peer(self, request: ListCompiled | GetCompiled) -> CompiledFiles:
        """It may block. Files are listed in the order in which they were made."""
        if isinstance(request, GetCompiled):
            with contextlib.suppress(KeyError, OSError):
                return _only(self.by_name[request.cache].read(request.path))
            return CompiledFiles()
        found = [each for cache in self.by_name.values() for each in cache.finished()]
        found.sort(key=lambda each: -each[0].modified)
        totals = zip(found, accumulate(size for _, size in found), strict=True)
        newest = [file for (file, _), total in totals if total <= _MOST_BYTES_SHARED]
        return CompiledFiles(tuple(reversed(newest)))


def _only(file: CompiledFile | None) -> CompiledFiles:
    return CompiledFiles((file,) if file else ())

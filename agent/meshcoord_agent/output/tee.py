"""What happens to one of a worker's streams on its way to the console."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

_LONGEST_LINE = 2**20


class StreamTee:
    def __init__(
        self,
        file: Path | None,
        is_shown: bool,
        prefix: bytes,
        filters: Sequence[str] | None,
        matches: Path | None,
    ) -> None:
        """Lines that are shown, and have one of the `filters`, are also added to `matches`."""
        self.is_plain = is_shown and not file
        self._is_shown = is_shown
        self._prefix = prefix
        self._filters = [os.fsencode(needle) for needle in filters or ()]
        self._file = _open(file)
        self._matches = _open(matches if filters else None)
        self._unfinished = b""

    def pass_on(self, data: bytes) -> bytes:
        """What the console should show of it."""
        _write(self._file, data)
        if not self._is_shown:
            return b""
        shown = []
        *lines, rest = data.split(b"\n")
        for part in filter(None, (*(line + b"\n" for line in lines), rest)):
            shown.append(part if self._unfinished else self._prefix + part)
            self._unfinished = (self._unfinished + part)[-_LONGEST_LINE:]
            if part.endswith(b"\n"):
                self._end_line()
        return b"".join(shown)

    def close(self) -> None:
        self._end_line()
        for fd in (self._file, self._matches):
            if fd is not None:
                os.close(fd)

    def _end_line(self) -> None:
        line, self._unfinished = self._unfinished, b""
        if any(needle in line for needle in self._filters):
            _write(self._matches, self._prefix + line)


def _open(file: Path | None) -> int | None:
    with contextlib.suppress(OSError):
        return os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666) if file else None
    return None


def _write(fd: int | None, data: bytes) -> None:
    # As for the console: if the disk is full, training matters more.
    with contextlib.suppress(OSError):
        while fd is not None and data:
            data = data[os.write(fd, data) :]

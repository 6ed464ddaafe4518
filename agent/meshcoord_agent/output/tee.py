"""What happens to one of a worker's streams on its way to the console."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

_LONGEST_LINE = 2**20


class _LogFile:
    """A file whose errors are told, and end nothing: if the disk is full, training matters more."""

    def __init__(self, path: Path | None, on_error: Callable[[OSError], None]) -> None:
        self.fd: int | None = None
        self._on_error = on_error
        try:
            if path:
                self.fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError as error:
            on_error(error)

    def write(self, data: bytes) -> None:
        try:
            while self.fd is not None and data:
                data = data[os.write(self.fd, data) :]
        except OSError as error:
            self._on_error(error)

    def close(self) -> None:
        try:
            if self.fd is not None:
                os.close(self.fd)
        except OSError as error:  # A network file system may tell of a full disk only now.
            self._on_error(error)


class StreamTee:
    def __init__(
        self,
        file: Path | None,
        is_shown: bool,
        prefix: bytes,
        filters: Sequence[str] | None,
        matches: Path | None,
        on_error: Callable[[OSError], None],
    ) -> None:
        """Lines that are shown, and have one of the `filters`, are also added to `matches`."""
        self.is_plain = is_shown and not file
        self._is_shown = is_shown
        self._prefix = prefix
        self._filters = [os.fsencode(needle) for needle in filters or ()]
        self._file = _LogFile(file, on_error)
        self._matches = _LogFile(matches if filters else None, on_error)
        self._unfinished = b""

    def pass_on(self, data: bytes) -> bytes:
        """What the console should show of it."""
        self._file.write(data)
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
        self._file.close()
        self._matches.close()

    def destination(self, console: int) -> int | None:
        """The one descriptor to which the stream should go, if it can't go to both."""
        if self._file.fd is not None:
            return self._file.fd
        return console if self._is_shown else None

    def _end_line(self) -> None:
        line, self._unfinished = self._unfinished, b""
        if any(needle in line for needle in self._filters):
            self._matches.write(self._prefix + line)

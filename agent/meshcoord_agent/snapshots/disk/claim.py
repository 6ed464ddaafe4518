"""Keeping two runs from using one folder.

The run that has it is named in a file, which its agents touch every second. A lock wouldn't do:
some shared file systems have none, and a frozen host would hold one for ever.
"""

from __future__ import annotations

import json
import os
import socket
import time
from pathlib import Path

from meshcoord_agent.snapshots.disk.threads import Progress
from meshcoord_common import private_files
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.text import one_line

TOUCH_SECONDS = 1.0
# A run whose file stays untouched for this long has died.
_WATCH_SECONDS = 4.0


class Claim:
    def __init__(self, directory: Path, run_id: str, job: str) -> None:
        self._directory, self._file = directory, directory / ".owner"
        self._run_id = run_id
        self._text = json.dumps({"run_id": run_id, "job": job, "host": socket.gethostname()})

    def take(self, progress: Progress) -> None:
        """Raises UsageError if a run that is alive has the folder."""
        self._create()
        first, until = self._read(), time.monotonic() + _WATCH_SECONDS
        while (now := self._read())[0].get("run_id") != self._run_id:
            owner, touched = now
            if not touched or time.monotonic() > until:
                private_files.replace(self._file, self._text)
            elif now != first and first[0]:
                raise UsageError(self._in_use(owner))
            first = now
            progress.note()
            time.sleep(0.05)
        os.utime(self._file)

    def touch(self) -> None:
        """Raises UsageError if another run has taken the folder."""
        self._create()
        if (owner := self._read()[0]).get("run_id", self._run_id) != self._run_id:
            raise UsageError(self._in_use(owner))
        os.utime(self._file)

    def release(self) -> None:
        """The file stays, so that it still shuts out the agents of any run before ours."""
        if self._read()[0].get("run_id") == self._run_id:
            os.utime(self._file, (0, 0))

    def _create(self) -> None:
        private_files.make_folder(self._directory)
        try:
            fd = os.open(self._file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, private_files.FILE_MODE)
        except FileExistsError:
            return
        with open(fd, "w", encoding="utf-8") as opened:
            opened.write(self._text)

    def _read(self) -> tuple[dict[str, str], int]:
        """Its text, and when it was touched. Opening it gets past an NFS client's cache."""
        with self._file.open("rb") as opened:
            touched = os.fstat(opened.fileno()).st_mtime_ns
            try:
                return dict(json.load(opened)), touched
            except (ValueError, TypeError):  # Its maker has yet to write it.
                return {}, touched

    def _in_use(self, owner: dict[str, str]) -> str:
        whose = one_line(f"job {owner.get('job')}, run {owner.get('run_id')}")
        return f"{self._directory} is in use by {whose}, on {one_line(str(owner.get('host')))}"

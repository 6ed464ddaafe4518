"""A launch's folder on one host. Its agent writes there, so no lost connection can hold it up."""

from __future__ import annotations

import base64
import contextlib
import fcntl
import json
import os
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from meshcoord_agent.processes import linux

News = dict[str, Any]

# On the connection, it sets news apart from whatever a login script prints.
MARK = b"meshrun> "
HEARTBEAT_SECONDS = 5.0
STREAMS = ("stdout", "stderr")
_CHUNK_BYTES = 2**16
# What is this far behind a launcher has surely reached it, and is cut from the file.
_KEPT_BYTES = 2**24


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def start(self, name: str, work: Callable[[], object]) -> None:
        """Fork a process that outlives the connection. It holds a lock for as long as it lives."""
        with open(self.folder / f"{name}.pid", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if pid := os.fork():
                lock.write(str(pid))
                return
            try:
                os.setsid()
                for fd, path in enumerate([Path(os.devnull), *map(self.folder.joinpath, STREAMS)]):
                    os.dup2(opened := os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT), fd)
                    os.close(opened)
                work()
            except Exception:
                traceback.print_exc()
            finally:
                sys.stderr.flush()
                os._exit(0)

    def is_running(self, name: str) -> bool:
        with contextlib.suppress(FileNotFoundError), open(self.folder / f"{name}.pid") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def signal(self, name: str, signum: int) -> None:
        with contextlib.suppress(OSError, ValueError):
            if self.is_running(name):
                os.kill(int((self.folder / f"{name}.pid").read_text()), signum)

    def end(self, name: str, seconds: float) -> None:
        """Ask it to exit, and kill it if it hasn't in that time."""
        for signum in (signal.SIGTERM, signal.SIGKILL):
            self.signal(name, signum)
            deadline = time.monotonic() + seconds
            while self.is_running(name) and time.monotonic() < deadline:
                time.sleep(0.01)

    def is_full(self) -> bool:
        return self.folder.exists() and shutil.disk_usage(self.folder).free < _CHUNK_BYTES

    def tell(self, kind: str, **fields: object) -> None:
        """Leave news for the launcher, with its place in the output."""
        with contextlib.suppress(OSError), open(self.folder / "news", "a") as file:
            file.write(json.dumps({"kind": kind, "after": self._sizes(), **fields}) + "\n")

    def read(self, offsets: dict[str, int]) -> Iterator[News]:
        """The output and news past these offsets, in order. It moves the offsets on."""
        sizes = self._sizes()
        with contextlib.suppress(FileNotFoundError), open(self.folder / "news", "rb") as file:
            file.seek(offsets["news"])
            for line in (line for line in file if line.endswith(b"\n")):
                with contextlib.suppress(ValueError):  # It was cut short by a full disk.
                    news = json.loads(line)
                    yield from self._output(offsets, news["after"])
                    yield news | {"offsets": offsets | {"news": offsets["news"] + len(line)}}
                offsets["news"] += len(line)
        yield from self._output(offsets, sizes)

    def _output(self, offsets: dict[str, int], sizes: dict[str, int]) -> Iterator[News]:
        for stream in (stream for stream in STREAMS if offsets[stream] < sizes[stream]):
            with open(self.folder / stream, "r+b") as file:
                file.seek(offsets[stream])
                while data := file.read(min(_CHUNK_BYTES, sizes[stream] - offsets[stream])):
                    offsets[stream] += len(data)
                    yield {
                        "kind": stream,
                        "data": base64.b64encode(data).decode(),
                        "offsets": offsets,
                    }
                if offsets[stream] > _KEPT_BYTES:
                    with contextlib.suppress(OSError):
                        linux.punch_hole(file.fileno(), 0, offsets[stream] - _KEPT_BYTES)

    def _sizes(self) -> dict[str, int]:
        paths = {stream: self.folder / stream for stream in STREAMS}
        return {name: path.stat().st_size if path.exists() else 0 for name, path in paths.items()}

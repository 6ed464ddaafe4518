"""What a launch's agent writes on its host, so that no lost connection can hold it up.

Its output goes to files in a temporary folder. Its news is in memory, where no full disk or cleaner
of /tmp can change it. All three are reached by descriptors, which the launch's processes share.
"""

from __future__ import annotations

import base64
import contextlib
import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from meshcoord_agent.output.old_folders import make_in_place_of_oldest
from meshcoord_agent.processes import linux
from meshcoord_common import private_files
from meshcoord_protocol.text import byte_size

News = dict[str, Any]

# On the connection, it sets news apart from whatever a login script prints.
MARK = b"meshrun> "
HEARTBEAT_SECONDS = 5.0
# For which a launcher tries to connect again.
GIVE_UP_SECONDS = 24 * 3600.0
STREAMS = ("stdout", "stderr")
_PREFIX = "meshrun-launch-"
_FDS = {"news": 100, "stdout": 101, "stderr": 102}
_CHUNK_BYTES = 2**16
# Of each stream: what stays behind a launcher's place in it, and what stays while there is none.
_KEPT_BYTES, _UNREAD_BYTES = 2**24, 2**26


class Spool:
    def __init__(self, folder: Path) -> None:
        """Take up the launch that has this folder, or had it. A new one's files are made."""
        self.folder = folder
        self._processes = {name: _find(folder, name) for name in ("agent", "coordinator")}
        holder = next(filter(None, self._processes.values()), None)
        for name, fd in _FDS.items():
            places = [Path(f"/proc/{holder.pid}/fd/{fd}")] if holder else []
            os.dup2(opened := _open([*places, folder / name], name in STREAMS), fd, False)
            os.close(opened)
        with contextlib.suppress(OSError):  # It shows that there is a reader.
            fcntl.lockf(_FDS["stdout"], fcntl.LOCK_SH)

    @classmethod
    def create(cls) -> Spool:
        try:
            return cls(make_in_place_of_oldest(_PREFIX, lambda old: bool(_find(old, "agent"))))
        except OSError:
            return cls(Path(os.devnull, _PREFIX + secrets.token_hex(8)))

    def start(self, name: str, work: Callable[[], object]) -> None:
        """Fork a process that outlives the connection."""
        if pid := os.fork():
            with contextlib.suppress(psutil.Error):
                self._processes[name] = psutil.Process(pid)
            return
        try:
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDWR), 0)
            for fd, stream in enumerate(STREAMS, start=1):
                os.dup2(_FDS[stream], fd)
            with socket.socket(socket.AF_UNIX) as sign:
                sign.bind(_sign_of(self.folder, name))
                sign.listen(socket.SOMAXCONN)
                threading.Thread(target=_bound_unread_output, daemon=True).start()
                work()
        except Exception:
            traceback.print_exc()
        finally:
            with contextlib.suppress(OSError):
                sys.stderr.flush()
            os._exit(0)

    def is_running(self, name: str) -> bool:
        with contextlib.suppress(psutil.Error):
            process = self._processes[name]
            return bool(process and process.is_running() and process.status() != "zombie")
        return False

    def signal(self, name: str, signum: int) -> None:
        with contextlib.suppress(psutil.Error):
            if process := self._processes[name]:
                process.send_signal(signum)

    def end(self, name: str, seconds: float) -> None:
        """Ask it to exit, and kill it if it hasn't in that time."""
        for signum in (signal.SIGTERM, signal.SIGKILL):
            self.signal(name, signum)
            deadline = time.monotonic() + seconds
            while self.is_running(name) and time.monotonic() < deadline:
                time.sleep(0.01)

    def is_full(self) -> bool:
        """Whether output is being lost."""
        disk = os.fstatvfs(_FDS["stdout"])
        return disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _CHUNK_BYTES

    def tell(self, kind: str, **fields: object) -> None:
        """Leave news for the launcher, with its place in the output."""
        line = json.dumps({"kind": kind, "after": _sizes(), **fields}) + "\n"
        with contextlib.suppress(OSError):
            os.write(_FDS["news"], line.encode())

    def has_told(self, kind: str) -> bool:
        return any(json.loads(line)["kind"] == kind for line in _news(0))

    def save_news(self) -> bool:
        """Write it to the folder, for a launcher that comes once our processes have gone."""
        try:
            private_files.write(self.folder / "news", b"".join(_news(0)).decode())
        except OSError:
            return False
        return True

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def read(self, offsets: dict[str, int]) -> Iterator[News]:
        """The output and news past these offsets, in order. It moves the offsets on."""
        sizes = _sizes()
        for line in _news(offsets["news"]):
            news = json.loads(line)
            yield from _output(offsets, news["after"])
            offsets["news"] += len(line)
            yield news | {"offsets": offsets}
        yield from _output(offsets, sizes)


def _open(places: list[Path], may_create: bool) -> int:
    """The first of these that opens, or else a file in memory."""
    flags = os.O_RDWR | os.O_APPEND | (os.O_CREAT if may_create else 0)
    for place in places:
        with contextlib.suppress(OSError):
            return os.open(place, flags, private_files.FILE_MODE)
    fcntl.fcntl(fd := linux.memory_file(), fcntl.F_SETFL, os.O_APPEND)
    return fd


def _sign_of(folder: Path, name: str) -> str:
    """The abstract socket by which a launch's process is found. Nothing is said on it."""
    return f"\0{folder.name}-{name}"


def _find(folder: Path, name: str) -> psutil.Process | None:
    with contextlib.suppress(OSError, psutil.Error), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        probe.connect(_sign_of(folder, name))
        pid, uid, _ = struct.unpack(
            "3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        return psutil.Process(pid) if pid and uid == os.geteuid() else None
    return None


def _sizes() -> dict[str, int]:
    return {stream: os.fstat(_FDS[stream]).st_size for stream in STREAMS}


def _news(offset: int) -> list[bytes]:
    data = os.pread(_FDS["news"], max(0, os.fstat(_FDS["news"]).st_size - offset), offset)
    return [line for line in data.splitlines(keepends=True) if line.endswith(b"\n")]


def _output(offsets: dict[str, int], sizes: dict[str, int]) -> Iterator[News]:
    for stream in (stream for stream in STREAMS if offsets[stream] < sizes[stream]):
        fd = _FDS[stream]
        with contextlib.suppress(OSError):
            if cut := os.lseek(fd, offsets[stream], os.SEEK_DATA) - offsets[stream]:
                offsets[stream] += cut
                text = f"{byte_size(cut)} of its {stream} were dropped while we were away"
                yield {"kind": "message", "text": text, "is_routine": False, "is_jobs": False}
        while (wanted := sizes[stream] - offsets[stream]) > 0:
            if not (data := os.pread(fd, min(_CHUNK_BYTES, wanted), offsets[stream])):
                break
            offsets[stream] += len(data)
            yield {"kind": stream, "data": base64.b64encode(data).decode(), "offsets": offsets}
        _drop_before(stream, offsets[stream] - _KEPT_BYTES)


def _bound_unread_output() -> None:
    while True:
        time.sleep(0.5)
        with contextlib.suppress(OSError):
            fcntl.lockf(_FDS["stdout"], fcntl.LOCK_EX | fcntl.LOCK_NB)
            for stream, size in _sizes().items():
                _drop_before(stream, size - _UNREAD_BYTES)
            fcntl.lockf(_FDS["stdout"], fcntl.LOCK_UN)


def _drop_before(stream: str, offset: int) -> None:
    if offset >= _CHUNK_BYTES:
        linux.punch_hole(_FDS[stream], 0, offset - offset % _CHUNK_BYTES)

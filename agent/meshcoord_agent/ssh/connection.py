"""The launcher's connection to one host. It is made again whenever it drops."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import random
import re
import selectors
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from subprocess import PIPE

from meshcoord_agent.ssh.spool import GIVE_UP_SECONDS, HEARTBEAT_SECONDS, MARK, STREAMS, News
from meshcoord_agent.ssh.targets import Target
from meshcoord_protocol.errors import EXIT_FAILED, EXIT_USAGE
from meshcoord_protocol.text import one_line

# The login's own folder must not be on the path. It has nothing that csh or fish would trip on.
_BOOT = "import sys; del sys.path[0]; from meshcoord_agent.remote_entry import main; main()"
_SILENT_SECONDS = 4 * HEARTBEAT_SECONDS
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0
_SHELLS_NOT_FOUND = 127
# A jump host with sshd's default MaxStartups drops logins at random once ten are pending.
_DROPPED = re.compile(r"exchange_identification|Connection (closed|reset) by \S+ port \d+")
_JUMP_FAILED = re.compile(r"open failed|Permission denied|verification failed|^ssh: ")
_FIRST_RETRY, _LONGEST_RETRY = 0.25, 2.0
# Python reads these as it starts, before we could send them.
_FOR_PYTHON = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "EBPYTHONPREFIXES")
_ADD_LIBRARIES = 'LD_LIBRARY_PATH="$0${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" exec "$@"'


@dataclass(frozen=True)
class Ssh:
    command: Sequence[str]
    variables: Mapping[str, str]
    # Seconds for which the launch waits for a host's first answer.
    patience: float

    @property
    def remote_command(self) -> str:
        given = self.variables
        settings = [f"{name}={given[name]}" for name in _FOR_PYTHON if name in given]
        libraries = given.get("LD_LIBRARY_PATH")
        shell = ["sh", "-c", _ADD_LIBRARIES, libraries] if libraries else []
        return shlex.join([*shell, "env", *settings, sys.executable, "-c", _BOOT])


class HostConnection:
    """Its thread writes the host's output to `fds`, and gives all other news to `on_news`."""

    def __init__(
        self,
        target: Target,
        ssh: Ssh,
        fds: Sequence[int],
        on_news: Callable[[HostConnection, News], None],
    ) -> None:
        self.target = target
        # Its spool, once it is ready.
        self.folder = ""
        self.is_connected = False
        # We have had it start an agent, and it has said that nothing of that is left.
        self.has_agent = self.is_clean = False
        self._command = [*ssh.command, target.login, ssh.remote_command]
        self._retries_until = time.monotonic() + ssh.patience - 2 * _LONGEST_RETRY
        self._fds = dict(zip(STREAMS, (fds[0], fds[-1]), strict=True))
        self._on_news = on_news
        self._offsets = dict.fromkeys(("news", *STREAMS), 0)
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._is_closing = threading.Event()

    def open(self, *requests: News) -> None:
        self._thread = threading.Thread(target=self._run, args=[requests], daemon=True)
        self._thread.start()

    def send(self, request: News) -> None:
        """It is lost if the connection is."""
        self.has_agent = self.has_agent or request["kind"] == "start"
        with self._lock, contextlib.suppress(OSError, ValueError):
            if self._process and self._process.stdin:
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()

    def close(self, cleans_up: bool) -> None:
        """Begin to close. Unless the host `cleans_up`, its agent goes on."""
        self._is_closing.set()
        if not self.is_connected:
            self._kill()
        elif cleans_up:
            self.send({"kind": "close"})
        with self._lock, contextlib.suppress(OSError):
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def wait_until_closed(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))
        self._kill()

    def _run(self, requests: Sequence[News]) -> None:
        why, code = self._first_session(requests)
        pause, lost_at = _FIRST_PAUSE, time.monotonic()
        while self.has_agent and time.monotonic() < lost_at + GIVE_UP_SECONDS:
            if self.is_connected:
                self.is_connected, pause, lost_at = False, _FIRST_PAUSE, time.monotonic()
                self._on_news(self, {"kind": "dropped", "why": why})
            if self._is_closing.wait(pause):
                return
            pause = min(2 * pause, _LONGEST_PAUSE)
            why, code = self._session(
                [{"kind": "attach", "folder": self.folder, "offsets": self._offsets}]
            )
        self.is_connected = False
        self._on_news(self, {"kind": "ended", "code": code, "error": why})

    def _first_session(self, requests: Sequence[News]) -> tuple[str, int]:
        pause = _FIRST_RETRY
        while True:
            why, code = self._session(requests)
            was_dropped = not self.is_connected and _DROPPED.search(why)
            if not was_dropped or time.monotonic() > self._retries_until:
                return why, code
            if self._is_closing.wait(random.uniform(0, pause)):
                return why, code
            pause = min(2 * pause, _LONGEST_RETRY)

    def _session(self, requests: Sequence[News]) -> tuple[str, int]:
        """Run ssh once. Returns why it ended, and the exit code that goes with that."""
        try:
            # Away from the terminal, it gets no Ctrl-C, and can't stop to ask for a password.
            process = subprocess.Popen(
                self._command, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True
            )
        except OSError as error:
            return f"can't run {self._command[0]}: {error.strerror}.", EXIT_USAGE
        self._process, complaints = process, None
        with contextlib.suppress(BrokenPipeError), process:
            if not self._is_closing.is_set():
                for request in requests:
                    self.send(request)
                complaints = self._read(process)
            self._kill()
        return _explain(complaints, process.returncode)

    def _read(self, process: subprocess.Popen[bytes]) -> bytes | None:
        """Until it exits. Returns the end of its stderr, or None if it fell silent."""
        assert process.stdout
        assert process.stderr
        out, err = process.stdout.fileno(), process.stderr.fileno()
        unread, complaints, selector = b"", b"", selectors.PollSelector()
        for fd in (out, err):
            selector.register(fd, selectors.EVENT_READ)
        while still_open := selector.get_map():
            patience = _SILENT_SECONDS if self.has_agent else None
            # A ControlMaster that ssh has left behind may keep stderr open.
            if not (ready := selector.select(patience if out in still_open else 0.2)):
                return None if out in still_open else complaints
            for fd in (key.fd for key, _ in ready):
                if not (data := os.read(fd, 2**18)):
                    selector.unregister(fd)
                elif fd == err:
                    complaints = (complaints + data)[-2000:]
                else:
                    *lines, unread = (unread + data).split(b"\n")
                    for line in (line for line in lines if line.startswith(MARK)):
                        self._hear(json.loads(line.removeprefix(MARK)))
        return complaints

    def _hear(self, news: News) -> None:
        self.is_connected = True
        self._offsets = news.get("offsets", self._offsets)
        self.is_clean = self.is_clean or news["kind"] == "clean"
        if news["kind"] == "ready":
            self.folder = news["folder"]
        if news["kind"] in STREAMS:
            data = memoryview(base64.b64decode(news["data"]))
            while data:
                data = data[os.write(self._fds[news["kind"]], data) :]
        else:
            self._on_news(self, news)

    def _kill(self) -> None:
        if self._process and self._process.poll() is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)


def _explain(complaints: bytes | None, status: int) -> tuple[str, int]:
    if complaints is None:
        return "it has stopped answering.", EXIT_FAILED
    lines = complaints.decode(errors="replace").strip().splitlines()
    # After a jump host's own words, ssh adds that its pipe has closed.
    lines = [line for line in lines if _JUMP_FAILED.search(line)] or lines
    said = one_line(lines[-1]).rstrip(".") if lines else "the connection was closed"
    if "No module named 'meshcoord" in said:
        return f"this version of meshcoord isn't installed in {sys.executable} there.", EXIT_USAGE
    if status == _SHELLS_NOT_FOUND or sys.executable in said:
        return f"{said}. It needs the same Python, with meshcoord, at the same path.", EXIT_USAGE
    return f"{said}.", EXIT_FAILED

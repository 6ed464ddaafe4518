"""The agent's stdout and stderr, shared between its workers and its own messages."""

from __future__ import annotations

import contextlib
import fcntl
import os
import queue
import selectors
import subprocess
import termios
import threading
import time
import tty
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from meshcoord_agent.output.agent_log import AgentLog
from meshcoord_agent.output.line_merger import LineMerger
from meshcoord_agent.output.tail import Tail
from meshcoord_agent.output.tee import StreamTee
from meshcoord_agent.output.traceback_folder import Label, TracebackFolder
from meshcoord_common.cli.background_writer import BackgroundWriter
from meshcoord_protocol.text import strip_control_characters

_TAIL_BYTES = 2**16
_CHUNK_BYTES = 2**16
# For a reader that has stalled, once the agent has been told to leave.
_PATIENCE_SECONDS = 2.0


@dataclass(eq=False)
class _Source:
    fd: int | None
    tee: StreamTee | None
    log: Tail
    # Without one, none of its tracebacks is folded.
    label: Label | None
    tail: bytes = b""


@dataclass(frozen=True)
class Streams:
    """One child's output: the descriptors to write to, and a way to ask what it last wrote."""

    fds: list[int]
    output_tail: Callable[[], list[Future[bytes]]]
    log: Tail

    def close(self) -> None:
        """Call this once the child has its copies."""
        for fd in self.fds:
            os.close(fd)


class Console:
    def __init__(self, log: AgentLog) -> None:
        self.log = log
        self._shows_progress = False
        # With one file behind both, one pipe keeps a worker's stdout and stderr in order.
        errors = _Sink(2, TracebackFolder(lambda text: f"{log.line(text)}\n".encode()))
        self._sinks = [errors] if os.path.sameopenfile(1, 2) else [_Sink(1), errors]
        self._terminal = termios.tcgetattr(0) if _in_foreground() else None

    def open_streams(self, tees: Sequence[StreamTee] = (), label: Label | None = None) -> Streams:
        """Open the output of a new child. With `tees`, stdout and stderr each get a pipe."""
        sinks = [self._sinks[0], self._sinks[-1]] if tees else self._sinks
        log = Tail()
        pairs = zip(sinks, tees or (None, None), strict=False)
        fds, sources = zip(*(sink.open(tee, log, label) for sink, tee in pairs), strict=True)
        return Streams(list(fds), lambda: list(map(_Sink.output_tail, sinks, sources)), log)

    def say(self, message: str, is_routine: bool = False, is_jobs: bool = False) -> None:
        """A message that `is_jobs` is about the whole job, and other hosts say it too."""
        if self.log.to_launcher:
            self.log.to_launcher("message", text=message, is_routine=is_routine, is_jobs=is_jobs)
        else:
            self._write(self.log.line(message, is_routine) + "\n")

    def report(self, text: str) -> None:
        """Print what the user has asked for, such as a table."""
        if self.log.to_launcher:
            self.log.to_launcher("report", text=text)
        elif self.log.is_json:
            self.say(text, is_routine=True)
        else:
            self._write("")
            self._sinks[0].write(f"{strip_control_characters(text)}\n".encode())

    def progress(self, message: str, is_worth_a_line: bool = True) -> None:
        """Show a message that, on a terminal that is ours alone, the next one replaces."""
        line, width = self.log.line(message), 0 if self.log.is_json else _width()
        if len(line) >= width > 0 and line.endswith(")"):
            line = line.rpartition(" (")[0]
        if len(line) < width:
            self._write(f"\r{line}")
            self._shows_progress = True
        elif is_worth_a_line:
            self.say(message, is_routine=True, is_jobs=True)

    def resize(self) -> None:
        for sink in self._sinks:
            sink.resize()

    def hurry(self) -> None:
        """Drop output from now on if its reader has stalled, so that workers can save and exit."""
        for sink in self._sinks:
            sink.writer.limit_patience(_PATIENCE_SECONDS)

    def keep_streams_open(self) -> None:
        """Have the processes that outlive us keep their output. A closed pipe would end them."""
        for sink in self._sinks:
            sink.outlives_us = True

    def close(self) -> None:
        """Write all that is left: however slow the reader, unless we were hurried."""
        self._write("")
        for sink in self._sinks:
            sink.close()
        self.log.is_stalled = not self._sinks[-1].writer.flush()
        # A worker that was killed at a debugger's prompt has left the terminal without echo.
        if self._terminal and _in_foreground():
            termios.tcsetattr(0, termios.TCSANOW, self._terminal)

    def _write(self, text: str) -> None:
        erase, self._shows_progress = "\r\x1b[K" if self._shows_progress else "", False
        self._sinks[-1].write((erase + text).encode(errors="backslashreplace"))


class _Sink:
    """One output file, and a thread that may block on it: a slow reader holds up the workers, as
    it would any program, but never the agent."""

    def __init__(self, fd: int, folder: TracebackFolder | None = None) -> None:
        self.writer = BackgroundWriter(fd)
        self.outlives_us = False
        self._fd = fd
        self._folder = folder
        self._merger = LineMerger()
        self._sources: set[_Source] = set()
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._wake = os.eventfd(0)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._wake, selectors.EVENT_READ)
        self._seconds_blocked = 0.0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def open(self, tee: StreamTee | None, log: Tail, label: Label | None) -> tuple[int, _Source]:
        ours, theirs = os.pipe() if tee and not tee.is_plain else self._pipe()
        os.set_blocking(ours, False)
        source = _Source(ours, tee, log, label)
        self._do(lambda: self._add(source, ours))
        return theirs, source

    def write(self, line: bytes) -> None:
        self._do(lambda: self._say(line))

    def output_tail(self, source: _Source) -> Future[bytes]:
        words: Future[bytes] = Future()
        words.set_running_or_notify_cancel()
        self._do(lambda: words.set_result(self._drain(source).tail))
        return words

    def resize(self) -> None:
        self._do(lambda: self._copy_size(*(s.fd for s in self._sources if s.fd is not None)))

    def close(self) -> None:
        self._do(None)
        self._thread.join()

    def _pipe(self) -> tuple[int, int]:
        """Workers see a terminal if we do, so they keep their colours, bars and line editing."""
        if os.isatty(self._fd):
            with contextlib.suppress(OSError):
                ours, theirs = os.openpty()
                tty.setraw(theirs)
                self._copy_size(ours)
                return ours, theirs
        return os.pipe()

    def _copy_size(self, *terminals: int) -> None:
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(self._fd, termios.TIOCGWINSZ, bytes(8))
            for fd in filter(os.isatty, terminals):
                fcntl.ioctl(fd, termios.TIOCSWINSZ, size)

    def _do(self, task: Callable[[], object] | None) -> None:
        self._tasks.put(task)
        os.eventfd_write(self._wake, 1)

    # The rest runs in the thread.

    def _run(self) -> None:
        while True:
            deadlines = self._merger.deadline, self._folder.deadline if self._folder else None
            deadline = min((each for each in deadlines if each is not None), default=None)
            ready = self._selector.select(None if deadline is None else deadline - self._now())
            for source in [key.data for key, _ in ready if key.data]:
                self._read(source)
            if any(key.fd == self._wake for key, _ in ready):
                os.eventfd_read(self._wake)
            while not self._tasks.empty():
                if (task := self._tasks.get()) is None:
                    self._finish()
                    return
                task()
            self._flush()

    def _say(self, line: bytes) -> None:
        self._unfold(is_urgent=True)  # A verdict comes after all that has led to it.
        self._merger.feed(self, line)

    def _unfold(self, is_urgent: bool) -> None:
        for writer, data in self._folder.take(self._now(), is_urgent) if self._folder else ():
            self._merger.feed(writer, data)
            if isinstance(writer, _Source) and writer.fd is None:
                self._merger.close(writer)

    def _add(self, source: _Source, fd: int) -> None:
        self._sources.add(source)
        self._selector.register(fd, selectors.EVENT_READ, source)

    def _read(self, source: _Source) -> bool:
        if source.fd is None:
            return False
        try:
            data = os.read(source.fd, _CHUNK_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # How a terminal says that its last writer has gone.
            data = b""
        if data:
            shown = source.tee.pass_on(data) if source.tee else data
            if self._folder and source.label is not None:
                shown = self._folder.feed(source, source.label, shown, self._now())
            self._merger.feed(source, shown)
            source.log.add(data)
            source.tail = (source.tail + data)[-_TAIL_BYTES:]
        else:
            self._selector.unregister(source.fd)
            os.close(source.fd)
            source.fd = None
            self._sources.remove(source)
            if source.tee:
                source.tee.close()
            self._merger.close(source)
        return bool(data)

    def _drain(self, source: _Source) -> _Source:
        # More reads than any pipe holds, yet bounded, in case something is still writing.
        for _ in range(256):
            if not self._read(source):
                break
        return source

    def _finish(self) -> None:
        for source in list(self._sources):
            self._merger.close(self._drain(source))
        self._unfold(is_urgent=True)
        self._flush()
        if self.outlives_us:
            for source in self._sources:
                self._hand_over(source)

    def _hand_over(self, source: _Source) -> None:
        assert source.fd is not None
        target = source.tee.destination(self._fd) if source.tee else self._fd
        os.set_blocking(source.fd, True)
        with contextlib.suppress(OSError):
            subprocess.Popen(
                ["cat"],
                stdin=source.fd,
                stdout=subprocess.DEVNULL if target is None else target,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def _flush(self) -> None:
        self._unfold(is_urgent=False)
        if data := self._merger.take(self._now()):
            started = time.monotonic()
            self.writer.write(data)
            self.writer.flush()
            self._seconds_blocked += time.monotonic() - started

    def _now(self) -> float:
        """A clock that stops while the reader holds us up, so that no line is cut for that."""
        return time.monotonic() - self._seconds_blocked


def _width() -> int:
    """The width of stderr's terminal, or 0 if we may not draw on it."""
    can_draw = _in_foreground(2) and os.environ.get("TERM") != "dumb"
    return os.get_terminal_size(2).columns if can_draw else 0


def _in_foreground(fd: int = 0) -> bool:
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:
        return False

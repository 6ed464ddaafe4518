"""The user's --on-event. Nothing waits for it, except for a moment at exit."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable
from typing import IO

from meshcoord_protocol.text import one_line

_MOST_SECONDS = 60.0
# A scheduler kills what is left when we exit, and the job's end is the news that matters most.
_EXIT_SECONDS = 5.0
# For the command before, so that quick ones finish in the order of their events.
_TURN_SECONDS = 1.0
_MOST_AT_ONCE = 64
_POLL_SECONDS = 0.02


class EventCommand:
    def __init__(self, command: str, complain: Callable[[str], None]) -> None:
        self._command = command
        self._complain = complain
        self._runs: list[asyncio.Task[None]] = []

    def run(self, event: str) -> None:
        """Start it, with this line of JSON as its input."""
        self._runs = [run for run in self._runs if not run.done()]
        if len(self._runs) >= _MOST_AT_ONCE:
            self._complain(f"--on-event was skipped once, as {_MOST_AT_ONCE} are still running")
        else:
            self._runs.append(asyncio.create_task(self._run(event, self._runs[-1:])))

    async def close(self) -> None:
        if self._runs:
            _, late = await asyncio.wait(self._runs, timeout=_EXIT_SECONDS)
            for run in late:
                run.cancel()
            await asyncio.wait(self._runs)

    async def _run(self, event: str, before: list[asyncio.Task[None]]) -> None:
        if before:
            await asyncio.wait(before, timeout=_TURN_SECONDS)
        try:
            # Files, since a pipe would keep us waiting for whatever the command leaves running.
            with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as printed:
                os.pwrite(given.fileno(), f"{event}\n".encode(), 0)
                if code := await self._exit_code(given, printed):
                    printed.seek(max(0, printed.seek(0, os.SEEK_END) - 400))
                    said = one_line(printed.read().decode(errors="replace"))
                    self._complain(f"--on-event failed with code {code}{said and ': '}{said}")
        except OSError as error:
            self._complain(f"can't run --on-event: {error.strerror}")

    async def _exit_code(self, given: IO[bytes], printed: IO[bytes]) -> int | None:
        loop = asyncio.get_running_loop()
        began = loop.time()
        process = subprocess.Popen(
            self._command,
            shell=True,
            stdin=given,
            stdout=printed,
            stderr=printed,
            start_new_session=True,
        )
        try:
            while process.poll() is None and loop.time() < began + _MOST_SECONDS:
                await asyncio.sleep(_POLL_SECONDS)
            return process.returncode
        finally:
            if process.returncode is None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                self._complain(f"--on-event was killed after {loop.time() - began:.0f} s")

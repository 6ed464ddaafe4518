"""Keeping each run's record up to date, for a coordinator whose store ends with it."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from meshcoord_common import private_files, run_records
from meshcoord_common.background import in_daemon_thread
from meshcoord_coordinator.jobs.leadership import Leadership
from meshcoord_coordinator.jobs.runner import JobRunner
from meshcoord_protocol.operator import RunRecord

_LOOK_SECONDS = 0.1
# For the last write. A home folder that doesn't answer mustn't keep us from exiting.
_LAST_SECONDS = 3.0
# Of a larger job, the record has no ranks.
_MOST_HOSTS_WITH_RANKS = 32


class Recorder:
    def __init__(
        self, leadership: Leadership, port: int, log_dir: str | None, warn: Callable[[str], None]
    ) -> None:
        self._leadership, self._port = leadership, port
        self._log_dir = Path(log_dir).absolute() if log_dir not in (None, "", os.devnull) else None
        self._warn, self._has_warned = warn, False
        # For each run: when we first saw it, and what was new at our last write, and when.
        self._began: dict[JobRunner, float] = {}
        self._written: dict[JobRunner, tuple[object, float]] = {}
        self._writing: asyncio.Future[str] | None = None

    async def run(self) -> NoReturn:
        while True:
            began = time.monotonic()
            await self._write_news()
            # A large job's record takes longer, and must leave us nearly all our time.
            await asyncio.sleep(_LOOK_SECONDS + min(5.0, 10 * (time.monotonic() - began)))

    async def finish(self) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._write_news(), _LAST_SECONDS)

    async def _write_news(self) -> None:
        if self._writing:
            await asyncio.shield(self._writing)
        term = self._leadership.term
        for run in term.registry.latest_runs() if term else ():
            written, at = self._written.get(run, (None, -math.inf))
            news = run.next_sequence, run.job.disk.snapshots
            is_stale = time.monotonic() > at + run_records.REFRESH_SECONDS
            if news != written or (is_stale and not run.job.record.outcome):
                self._written[run] = news, time.monotonic()
                self._writing = in_daemon_thread(partial(self._write, self._record_of(run)))
                if (trouble := await asyncio.shield(self._writing)) and not self._has_warned:
                    self._has_warned = True
                    self._warn(f"warning: can't keep this run's record in {trouble}")

    def _record_of(self, run: JobRunner) -> RunRecord:
        status = self._leadership.status(run, len(run.job.hosts) <= _MOST_HOSTS_WITH_RANKS)
        verdicts = (run.timeline.verdict_on(each.generation) for each in run.timeline.chapters)
        return RunRecord(
            run_records.FORMAT,
            self._began.setdefault(run, time.time()),
            socket.gethostname(),
            os.getpid(),
            status,
            run.all_events,
            tuple(filter(None, verdicts)),
            self._port,
        )

    def _write(self, record: RunRecord) -> str:
        """Returns where it has failed, and why."""
        text, trouble = run_records.as_text(record), ""
        if self._log_dir:
            try:
                private_files.make_folder(self._log_dir)
                private_files.replace(self._log_dir / f"run-{record.status.run_id}.json", text)
            except OSError as error:
                trouble = f"{self._log_dir}: {error.strerror}"
        try:
            run_records.save(run_records.file_name(record), text)
        except OSError as error:
            trouble = f"{run_records.state_folder()}: {error.strerror}"
        return trouble

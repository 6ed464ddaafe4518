"""Answering `status`, `why` and `events` from a run's record, when no coordinator has the job."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import datetime
from itertools import islice
from pathlib import Path

import click
import psutil

from meshcoord import Client
from meshcoord_common import run_records
from meshcoord_common.reports.status_json import Json, describe, summarize
from meshcoord_common.reports.verdict_json import why_json
from meshcoord_common.reports.verdict_text import explain
from meshcoord_protocol.address import is_loopback, parse_addresses
from meshcoord_protocol.errors import NotFound, Unauthenticated, Unavailable, UsageError
from meshcoord_protocol.job import Phase
from meshcoord_protocol.operator import JobStatus, RunRecord
from meshcoord_protocol.text import duration, strip_control_characters

_MOST_LISTED, _MOST_EARLIER_RUNS = 20, 5
_NO_COORDINATOR_HAS_IT = (NotFound, Unavailable, Unauthenticated)


class RecordedRun:
    """It answers as a Client does."""

    def __init__(self, file: Path, record: RunRecord, earlier: tuple[str, ...] = ()) -> None:
        self.file, self._record = file, record
        status, now = record.status, time.time()
        self.age = max(0.0, now - status.time)
        self._status = replace(status, earlier_runs=earlier)
        self._is_cut_off = not status.phase.is_final and not self._may_be_alive()
        if self._is_cut_off:
            self._status = self._as_cut_off(self._status)
        if self._status.phase.is_final:
            step_age = None if status.step_age is None else status.step_age + self.age
            self._status = replace(self._status, time=now, step_age=step_age)

    @property
    def goes_on(self) -> bool:
        return not self._status.phase.is_final

    def summary(self) -> Json:
        return self._marked(summarize(self._status))

    def status(self, job: str, *, ranks: bool = True) -> Json:
        return self._marked(describe(self._status, ranks))

    def why(self, job: str, *, generation: int | None = None) -> Json:
        verdicts = {each.cause.generation: each for each in self._record.verdicts}
        if generation is not None and generation not in verdicts:
            raise NotFound(f"the record has no failure of generation {generation}.")
        verdict = verdicts.get(max(verdicts, default=0) if generation is None else generation)
        answer = why_json(replace(self._status, verdict=verdict))
        if self._is_cut_off:
            before = explain(verdict) if verdict else "no generation is known to have failed"
            answer["message"] = f"{before}\njob {self._status.job}: {self._status.reason}"
        return self._marked(answer)

    def events(self, job: str, *, follow: bool = False) -> Iterator[Json]:
        if follow and self.goes_on:
            raise UsageError("a record can't be followed. Give the job's --coordinator.")
        return map(asdict, self._record.events)

    def _marked(self, answer: Json) -> Json:
        phase = "unknown" if self._is_cut_off else answer["phase"]
        return answer | {"phase": phase, "record": str(self.file)}

    def _may_be_alive(self) -> bool:
        record = self._record
        has_exited = record.host == socket.gethostname() and not psutil.pid_exists(record.pid)
        return not has_exited and self.age < 4 * run_records.REFRESH_SECONDS

    def _as_cut_off(self, status: JobStatus) -> JobStatus:
        when = datetime.fromtimestamp(status.time).isoformat(" ", "seconds")
        reason = (
            f"its record ends at {when}, while it was {status.phase}. Its coordinator on "
            f"{self._record.host} was killed, or that host was lost."
        )
        ended = replace(status, phase=Phase.FAILED, ended=status.time, reason=reason)
        # What its hosts held and did is no longer so.
        disk = status.snapshot and status.snapshot.disk
        kept = disk and status.snapshot and replace(status.snapshot, bytes=0, copies=0)
        return replace(ended, hosts=(), stuck=None, snapshot=kept or None)


def who_knows(client: Client, job: str) -> Client | RecordedRun:
    """The coordinator, unless only a record knows of this job. `job` may be a record's file."""
    if job.endswith(".json") and Path(job).is_file():
        return RecordedRun(Path(job), run_records.read(Path(job)))
    found = run_records.newest_first(job)
    if not (latest := next(found, None)):
        return client
    file, record = latest
    try:
        client.status(job, ranks=False)
    except NotFound:
        pass
    except _NO_COORDINATOR_HAS_IT:
        # One that was named may have a newer run, unless it was the recorded run's own.
        if _named() and not (isinstance(record, RunRecord) and _is_named(record)):
            raise
    else:
        return client
    if isinstance(record, UsageError):
        raise record
    others = (each for _, each in found if isinstance(each, RunRecord))
    earlier = tuple(each.status.run_id for each in islice(others, _MOST_EARLIER_RUNS))
    run = RecordedRun(file, record, earlier)
    where = f" Its coordinator is on {record.host}." if run.goes_on else ""
    _say(
        "No coordinator that answers here has this job, so this is from its record of "
        f"{duration(run.age)} ago, {file}.{where}"
    )
    return run


def all_jobs(client: Client) -> list[Json]:
    """The latest runs that only a record knows of, the oldest first, and then the coordinators'."""
    records = (each for each in run_records.newest_first() if isinstance(each[1], RunRecord))
    recent = list(islice(records, _MOST_LISTED))
    try:
        live = client.jobs()
    except _NO_COORDINATOR_HAS_IT:
        if _named() or not recent:
            raise
        live = []
    known = {each["run_id"] for each in live}
    recorded = [
        RecordedRun(file, record).summary()
        for file, record in reversed([] if _named() else recent)
        if isinstance(record, RunRecord) and record.status.run_id not in known
    ]
    if recorded:
        _say(f"Runs that no coordinator here has are from their records in {recent[0][0].parent}.")
    return [*recorded, *live]


def _named() -> str:
    """What --coordinator says, if anything."""
    return click.get_current_context().params["coordinator"] or ""


def _is_named(record: RunRecord) -> bool:
    def machine(name: str) -> str:
        is_here = name == "localhost" or is_loopback(name)
        return (socket.gethostname() if is_here else name).partition(".")[0]

    its = machine(record.host), record.port
    return any((machine(each.host), each.port) == its for each in parse_addresses(_named()))


def _say(message: str) -> None:
    click.echo(strip_control_characters(message), err=True)

"""The files that runs with no `coordinator serve` leave, so that they can be asked about later."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from meshcoord_common import private_files
from meshcoord_protocol.codec import from_json, to_json
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.operator import RunRecord

FORMAT = 1
MOST_RECORDS, MOST_BYTES = 200, 2**20
# A run that goes on writes its record this often, even if nothing has happened.
REFRESH_SECONDS = 15.0


def state_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "meshcoord")


def file_name(record: RunRecord) -> str:
    """They sort by age, and a job's can be found without reading any."""
    status = record.status
    return f"{round(1000 * record.began)}-{_mark(status.job)}-{status.run_id}.json"


def as_text(record: RunRecord) -> str:
    """To fit, it does without the hosts, and then without its oldest events and verdicts."""
    while len(text := to_json(record)) > MOST_BYTES and (record.status.hosts or record.events):
        if record.status.hosts:
            record = replace(record, status=replace(record.status, hosts=()))
        else:
            events, verdicts = record.events, record.verdicts
            events, verdicts = events[-(-len(events) // 2) :], verdicts[len(verdicts) // 2 :]
            record = replace(record, events=events, verdicts=verdicts)
    return text


def save(name: str, text: str) -> None:
    """Raises OSError. A new one takes the place of the one that was written longest ago."""
    folder = state_folder() / "runs"
    private_files.make_folder(folder)
    is_new = not (folder / name).exists()
    private_files.replace(folder / name, text)
    if is_new and len(all_files := list(folder.iterdir())) > MOST_RECORDS:
        with contextlib.suppress(FileNotFoundError):  # Another run is doing the same.
            for file in sorted(all_files, key=os.path.getmtime)[:-MOST_RECORDS]:
                file.unlink()


def read(file: Path) -> RunRecord:
    """Raises UsageError."""
    try:
        with file.open("rb") as opened:
            record = from_json(RunRecord, opened.read(8 * MOST_BYTES))
    except OSError as error:
        raise UsageError(f"can't read {file}: {error.strerror}.") from None
    except UsageError:
        raise UsageError(f"{file} isn't the record of a run, or is damaged.") from None
    if record.format != FORMAT:
        raise UsageError(f"{file} has format {record.format}, and this meshcoord reads {FORMAT}.")
    return record


def newest_first(job: str | None = None) -> Iterator[tuple[Path, RunRecord | UsageError]]:
    """This user's records: all, or those of the job with this name or run id."""
    all_files: list[Path] = []
    with contextlib.suppress(OSError):
        all_files = sorted((state_folder() / "runs").glob("*-*-*.json"), reverse=True)
    for file in all_files:
        _, mark, run_id = file.stem.split("-", 2)
        if job is None or mark == _mark(job) or run_id == job:
            try:
                record = read(file)
            except UsageError as error:
                yield file, error
                continue
            if job in (None, record.status.job, record.status.run_id):
                yield file, record


def _mark(job: str) -> str:
    return f"{zlib.crc32(os.fsencode(job)):08x}"

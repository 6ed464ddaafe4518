"""`coordinator status`, once or again and again."""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from meshcoord import Client
from meshcoord_common.reports.status_json import Json
from meshcoord_coordinator.cli import records, render
from meshcoord_protocol.errors import NotFound, Unavailable
from meshcoord_protocol.job import Phase
from meshcoord_protocol.text import strip_control_characters

_EVERY_SECONDS = 1.0
# In a pipe, how often a status is repeated in which only steps and times have moved.
_REPEAT_SECONDS = 30.0


def show(client: Client, job: str | None, as_json: bool) -> None:
    if job is None:
        _print({"jobs": records.all_jobs(client)}, as_json)
        return
    source = records.who_knows(client, job)
    status = source.status(job, ranks=as_json)
    if not as_json and sum(host["devices"] for host in status["hosts"]) <= render.MOST_ROWS:
        status = source.status(job)
    _print(status, as_json)


def watch(client: Client, job: str | None, as_json: bool) -> None:
    """Show the status again and again, until the job ends or we are interrupted."""
    if job:
        wait_until_known(client, job, math.inf)
    console = render.open_console()
    if as_json or not console.is_terminal or console.is_dumb_terminal:
        _watch_in_a_pipe(client, job, as_json)
        return
    with Live(console=console, auto_refresh=False) as live:
        for status, trouble in _statuses(client, job):
            warning = [Text(strip_control_characters(trouble), style="red")] if trouble else []
            live.update(Group(*warning, _laid_out(status)), refresh=True)


def wait_until_known(client: Client, job: str, seconds: float) -> None:
    """Wait for a job that is about to be launched, perhaps with its coordinator."""
    deadline, told = time.monotonic() + seconds, ""
    while True:
        try:
            client.status(job, ranks=False)
            return
        except (NotFound, Unavailable) as error:
            if time.monotonic() >= deadline:
                raise
            if told != (told := strip_control_characters(str(error))):
                print(f"waiting for job {job}: {told}", file=sys.stderr)
        time.sleep(_EVERY_SECONDS / 4)


def _watch_in_a_pipe(client: Client, job: str | None, as_json: bool) -> None:
    shown, shown_at, told = None, 0.0, ""
    for status, trouble in _statuses(client, job):
        if trouble not in ("", told):
            print(trouble, file=sys.stderr)
        told = trouble
        is_due = time.monotonic() - shown_at >= _REPEAT_SECONDS
        if not trouble and (is_due or _gist(status) != shown):
            if shown is not None and not as_json:
                print()
            _print(status, as_json)
            shown, shown_at = _gist(status), time.monotonic()


def _statuses(client: Client, job: str | None) -> Iterator[tuple[Json, str]]:
    """Each new status, with why it is out of date if it is. Only the first call must succeed."""
    status = _ask(client, job)
    yield status, ""
    while job is None or not Phase(status["phase"]).is_final:
        time.sleep(_EVERY_SECONDS)
        try:
            latest = _ask(client, job)
        except Unavailable as error:
            yield status, f"{error} This is the last status that we got; we keep trying."
            continue
        if latest.get("run_id") != status.get("run_id"):
            yield status, "This run has ended since, and a new one has taken its name."
            return
        yield (status := latest), ""


def _ask(client: Client, job: str | None) -> Json:
    return {"jobs": client.jobs()} if job is None else client.status(job, ranks=False)


def _gist(status: Json) -> object:
    if "jobs" in status:
        return list(map(_gist, status["jobs"]))
    moving = ("progress", "advice", "generations", "lost")
    return status | {key: bool(status.get(key)) for key in moving}


def _laid_out(status: Json) -> RenderableType:
    return render.job_list(status["jobs"]) if "jobs" in status else render.job_summary(status)


def _print(status: Json, as_json: bool) -> None:
    if as_json:
        print(json.dumps(status), flush=True)
    else:
        render.show(_laid_out(status))

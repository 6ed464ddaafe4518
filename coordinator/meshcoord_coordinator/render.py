"""The operator commands' JSON, laid out for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

Json = dict[str, Any]

_COLOURS = {"running": "green", "succeeded": "green", "failed": "red", "stopped": "red"}


def show_jobs(jobs: Sequence[Json]) -> None:
    if not jobs:
        _console().print("No jobs.")
        return
    rows = (
        (job["job"], _phase(job), job["generation"], _axes(job["mesh"]), _first_line(job["reason"]))
        for job in jobs
    )
    _console().print(_table(("JOB", "PHASE", "GENERATION", "MESH", "NOTE"), rows))


def show_job(job: Json) -> None:
    console = _console()
    restarts = f"{job['restarts']} of {job['max_restarts']} restarts used"
    console.print(
        f"job {job['job']}:", _phase(job), f"(generation {job['generation']}, {restarts})"
    )
    plan = f", plan {job['digest'][:12]}" if job["digest"] else ""
    console.print(f"mesh {_axes(job['mesh'])}, {job['mode']}{plan}")
    if job["reason"]:
        console.print(job["reason"])
    if (cause := job["cause"]) and cause["message"] not in job["reason"]:
        console.print(f"last failure, in generation {cause['generation']}: {cause['message']}")
    if job["hosts"]:
        hosts = ((h["id"], h["state"], h["devices"], h["topology"] or "-") for h in job["hosts"])
        console.print("", _table(("HOST", "STATE", "DEVICES", "TOPOLOGY"), hosts))
    if job["ranks"]:
        columns = ("RANK", "HOST", "LOCAL", "COORDS", "PID", "INIT")
        console.print("", _table(columns, map(_rank_row, job["ranks"])))


def event_line(event: Json) -> str:
    time = datetime.fromtimestamp(event["time"]).isoformat(" ", "milliseconds")
    return f"{time}  gen {event['generation']}  {event['kind']:<9}  {_first_line(event['message'])}"


def _rank_row(rank: Json) -> tuple[object, ...]:
    report = rank["report"]
    init = f"{report['backend'] or 'no groups'}, {report['seconds']:.2f} s" if report else "-"
    first, *others = (_axes(device["coords"]) for device in rank["devices"])
    coords = f"{first} ... {others[-1]}" if len(others) > 1 else " ".join([first, *others])
    return rank["rank"], rank["host"], rank["local_rank"], coords, rank["pid"] or "-", init


def _console() -> Console:
    # Names come from agents, so they are never read as markup. A pipe gets unbroken lines.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000
    return console


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(str(cell)) for cell in row))
    return table


def _phase(job: Json) -> Text:
    return Text(job["phase"], style=_COLOURS.get(job["phase"], "yellow"))


def _axes(values: dict[str, int]) -> str:
    return ",".join(f"{name}={value}" for name, value in values.items())


def _first_line(text: str) -> str:
    return text.partition("\n")[0]

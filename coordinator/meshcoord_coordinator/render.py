"""The operator commands' JSON, laid out for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime

from rich.console import Console
from rich.table import Table
from rich.text import Text

from meshcoord.job_json import Json
from meshcoord_protocol.wording import listed

_MOST_ROWS = 64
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
    if progress := job["progress"]:
        console.print(f"step {progress['step']}, {progress['steps_per_second']:.3g} steps a second")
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


def show_plan(plan: Json) -> None:
    """A row for each group along the last axis."""
    console = _console()
    console.print(f"mesh {_axes(plan['mesh'])}, {plan['mode']}, plan {plan['digest'][:12]}")
    *outer, (last, width) = plan["mesh"].items()
    devices = [(rank, device) for rank in plan["ranks"] for device in rank["devices"]]
    places = {host["id"]: host["topology"] for host in plan["hosts"]}
    starts = range(0, len(devices), width)
    rows: list[Sequence[object]] = [
        _plan_row(devices[start : start + width], places) for start in starts[:_MOST_ROWS]
    ]
    columns = (
        *(name.upper() for name, _ in outer),
        "RANKS",
        f"DEVICES ALONG {last.upper()}",
        "TOPOLOGY",
    )
    console.print("", _table(columns, rows))
    if len(starts) > _MOST_ROWS:
        console.print(f"and {len(starts) - _MOST_ROWS} more rows; --json has them all")
    console.print()
    for name, reach in plan["axes"].items():
        crosses = f"crosses {reach['crosses']}s" if reach["crosses"] else "stays"
        within = "" if reach["within"] == "cluster" else f" within one {reach['within']}"
        console.print(f"{name} {crosses}{within}")
    if spares := [host["id"] for host in plan["hosts"] if host["state"] == "spare"]:
        console.print(f"spare: {listed(spares)}")
    for warning in plan["warnings"]:
        console.print(f"warning: {warning}")


def _plan_row(row: Sequence[tuple[Json, Json]], places: dict[str, str]) -> Sequence[object]:
    by_host: dict[str, list[int]] = {}
    for rank, device in row:
        by_host.setdefault(rank["host"], []).append(device["index"])
    cells = [f"{host}:{_span(indices[0], indices[-1])}" for host, indices in by_host.items()]
    *outer, _ = row[0][1]["coords"].values()
    topology = listed(dict.fromkeys(places[host] or "-" for host in by_host), " ")
    return *outer, _span(row[0][0]["rank"], row[-1][0]["rank"]), listed(cells, " "), topology


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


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

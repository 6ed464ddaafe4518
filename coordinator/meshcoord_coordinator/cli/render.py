"""The operator commands' JSON, laid out for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from meshcoord_common.reports.losses import UNKNOWN_ENDING
from meshcoord_common.reports.status_json import Json, host_groups
from meshcoord_protocol.text import count, duration, listed, strip_control_characters

MOST_ROWS = 64
_GENERATIONS_SHOWN = _STRAGGLERS_SHOWN = 3
_PHASE_BEGAN = {"waiting": "began", "starting": "planned", "running": "started"}
_COLOURS = {
    **dict.fromkeys(("running", "succeeded", "started", "initialized", "finished"), "green"),
    **dict.fromkeys(("failed", "lost", "unreachable", "stalled", "hung"), "red"),
    **dict.fromkeys(("stopped", "spare"), ""),
}


def job_list(jobs: Sequence[Json]) -> RenderableType:
    if not jobs:
        return Text("No jobs.")
    rows = (
        (
            job["job"],
            _phase(job),
            job["generation"],
            _mesh(job),
            _clock(job["began"]) if job["began"] else "-",
            job["run_id"],
            _first_line(job["reason"]) or _pace(job),
        )
        for job in jobs
    )
    return _table(("JOB", "PHASE", "GENERATION", "MESH", "BEGAN", "RUN", "NOTE"), rows)


def job_summary(job: Json) -> RenderableType:
    """One job, with what is wrong and what to do first. Its length hardly grows with the job."""
    restarts = f"{job['restarts']} of {job['max_restarts']} --max-restarts used"
    if window := job["restart_window"]:
        allowed = f"--max-restarts allows {job['max_restarts']} in {duration(window)}"
        restarts = f"{count(job['restarts'], 'restart')} spent; {allowed}"
    heading = Text.assemble(
        _text(f"job {job['job']}: "),
        _phase(job),
        f"{_since(job)} (generation {job['generation']}, {restarts})",
    )
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(overflow="fold")
    for label, fact in _facts(job):
        facts.add_row(label, _text(fact))
    parts: list[RenderableType] = [heading, facts]
    if job["ranks"]:
        columns = ("RANK", "HOST", "LOCAL", "COORDS", "PID", "STATE", "INIT")
        parts += ["", _table(columns, map(_rank_row, job["ranks"]))]
    return Group(*parts)


def _facts(job: Json) -> Iterator[tuple[str, object]]:
    if job["reason"]:
        yield "now", job["reason"]
    if job["advice"]:
        yield "to do", Text(strip_control_characters(job["advice"]), style="bold")
    plan = f", plan {job['digest'][:12]}" if job["digest"] else ""
    yield "mesh", f"{_mesh(job)}, {job['mode']}, {job['runtime']} on {job['device']}{plan}"
    if job["progress"] or job["phase"] == "running":
        yield "steps", _pace(job) or "none reported; `coordinator stacks` shows what the workers do"
    if job["snapshot"]:
        yield "snapshot", job["snapshot"]["message"]
    if job["non_finite"]:
        yield "loss", job["non_finite"]["message"]
    for number, straggler in enumerate(job["stragglers"][:_STRAGGLERS_SHOWN]):
        yield "" if number else "slow", straggler["message"]
    for number, off in enumerate(job["features_off"]):
        yield "" if number else "warning", off["message"]
    never_began = job["ended"] and not job["digest"]
    for number, group in enumerate(host_groups([] if never_began else job["hosts"])):
        doing = _coloured(group["doing"])
        line = Text.assemble(f"{group['count']} ", doing, _text(f": {group['names']}"))
        yield "" if number else "hosts", line

    over = [each for each in job["generations"] if each["generation"] < job["generation"]]
    if (cause := job["cause"]) and cause["message"] not in job["reason"]:
        yield "last cause", f"generation {cause['generation']}: {cause['message']}"
    if restored := job["restored"]:
        yield "state", f"generation {restored['generation']}: {restored['message']}"
    if (lost := job["lost"])["seconds"] or over:
        yield "lost", "time {seconds}, steps {steps}; goodput {goodput}".format(**lost["text"])
    if over:
        latest = ", ".join(map(_ending, over[-_GENERATIONS_SHOWN:]))
        yield "history", f"{count(job['generation'], 'new generation')}: {latest}"
    if earlier := job["earlier_runs"]:
        yield "earlier runs", f"{', '.join(earlier)}; give one in place of the name"


def _mesh(job: Json) -> str:
    axes = _axes(job["mesh"])
    return f"unknown (planned as {axes})" if job["mesh_is_unknown"] else axes


def _ending(generation: Json) -> str:
    why = generation["message" if generation["ending"] == "planned" else "ending"]
    return f"{why} {'after' if why == UNKNOWN_ENDING else 'at'} {_clock(generation['ended'])}"


def _pace(job: Json) -> str:
    if not (progress := job["progress"]):
        return ""
    if job["phase"] != "running":
        return f"step {progress['step']}"
    rate, age = progress["steps_per_second"], progress["seconds_ago"]
    parts = [f"step {progress['step']}"]
    if rate >= 1:
        parts.append(f"{rate:.3g} steps a second")
    elif rate:
        parts.append(f"a step every {duration(1 / rate)}")
    if age > 5:
        parts.append(f"the last one {duration(age)} ago")
    return ", ".join(parts)


def _since(job: Json) -> str:
    key = _PHASE_BEGAN.get(job["phase"], "ended")
    if job["looks_stuck"] or not (moment := job["generations"] and job["generations"][-1][key]):
        return ""
    return f" {'at' if job['ended'] else 'since'} {_clock(moment)}"


def _clock(moment: float) -> str:
    then = datetime.fromtimestamp(moment)
    return then.strftime("%H:%M:%S" if then.date() == datetime.now().date() else "%b %d %H:%M")


def show_plan(plan: Json) -> None:
    """A row for each group along the last axis."""
    console = open_console()
    console.print(f"mesh {_axes(plan['mesh'])}, {plan['mode']}, plan {plan['digest'][:12]}")
    *outer, (last, width) = plan["mesh"].items()
    devices = [(rank, device) for rank in plan["ranks"] for device in rank["devices"]]
    places = {host["id"]: host["topology"] for host in plan["hosts"]}
    starts = range(0, len(devices), width)
    rows: list[Sequence[object]] = [
        _plan_row(devices[start : start + width], places) for start in starts[:MOST_ROWS]
    ]
    columns = (
        *(name.upper() for name, _ in outer),
        "RANKS",
        f"DEVICES ALONG {last.upper()}",
        "TOPOLOGY",
    )
    console.print("", _table(columns, rows))
    if len(starts) > MOST_ROWS:
        console.print(f"and {len(starts) - MOST_ROWS} more rows; --json has them all")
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
    message = strip_control_characters(_first_line(event["message"]))
    return f"{time}  gen {event['generation']}  {event['kind']:<9}  {message}"


def _rank_row(rank: Json) -> tuple[object, ...]:
    report = rank["report"]
    init = f"{report['backend'] or 'no groups'}, {report['seconds']:.2f} s" if report else "-"
    first, *others = (_axes(device["coords"]) for device in rank["devices"])
    coords = f"{first} ... {others[-1]}" if len(others) > 1 else " ".join([first, *others])
    pid, state = rank["pid"] or "-", _coloured(rank["state"])
    return rank["rank"], rank["host"], rank["local_rank"], coords, pid, state, init


def open_console() -> Console:
    # Names come from agents, so they are never read as markup. A pipe gets unbroken lines.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000
    return console


def show(content: RenderableType) -> None:
    """Print it. A pipe gets no padding at the ends of its lines."""
    if (console := open_console()).is_terminal:
        console.print(content)
        return
    with console.capture() as captured:
        console.print(content)
    print(*map(str.rstrip, captured.get().splitlines()), sep="\n", flush=True)


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _text(value: object) -> Text:
    return value if isinstance(value, Text) else Text(strip_control_characters(str(value)))


def _phase(job: Json) -> Text:
    return Text("running, but stuck", "red") if job["looks_stuck"] else _coloured(job["phase"])


def _coloured(word: str) -> Text:
    return Text(word, style=_COLOURS.get(word, "yellow"))


def _axes(values: dict[str, int]) -> str:
    return ",".join(f"{name}={value}" for name, value in values.items())


def _first_line(text: str) -> str:
    return text.partition("\n")[0]

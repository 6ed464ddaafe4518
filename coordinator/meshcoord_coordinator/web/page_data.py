"""What the page asks for: all of a job in brief, and one rank in full."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict

from rich.text import Text

from meshcoord_common.reports.ranks import RankState
from meshcoord_common.reports.status_json import Json, describe, host_groups, rank_json
from meshcoord_common.reports.verdict_text import explain, explain_stacks
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import EventKind
from meshcoord_coordinator.jobs.runner import JobRunner
from meshcoord_coordinator.jobs.timeline import Timeline
from meshcoord_coordinator.rpc.log_reading import read_log
from meshcoord_coordinator.rpc.profiling import take_profile
from meshcoord_coordinator.views.mesh_grid import cells
from meshcoord_protocol.errors import NotFound
from meshcoord_protocol.operator import JobStatus, LogRequest

_LETTERS = {state: ord("a") + index for index, state in enumerate(RankState)}
# The page has a colour for each of these shares by which a rank is slower than its peers.
_SLOWER_BY = (0.0, 0.05, 0.12, 0.25, 0.5)
_HOST_EVENTS = (EventKind.LOST, EventKind.LEFT, EventKind.DRAINED, EventKind.REPLACED)
_MOST_EVENTS, _MOST_LOG_LINES = 12, 200
_PROFILED_STEPS = 3


def overview(run: JobRunner, status: JobStatus) -> Json:
    """The whole job, with a letter for each device in `cells` and in `heat`.

    In `cells`, a is the first of `states`. In `heat`, a is unknown, and b the first of `slower_by`.
    """
    job, found, verdict = run.job, describe(status, with_ranks=False), status.verdict
    # A rank that has just failed, or that hangs, has a colour of its own.
    is_past = verdict and verdict.cause.generation < status.generation and not status.stuck
    cause = verdict.cause if verdict and is_past and not verdict.suspects else None
    letters, blamed = bytearray(b"a" * (status.mesh.size if job.plan else 0)), []
    ratios = job.stragglers.ratios
    heat = letters.copy() if ratios else bytearray()
    for cell in cells(job):
        letters[cell.position] = _LETTERS[cell.owner.state]
        if ratio := ratios.get(cell.owner.rank):
            heat[cell.position] += max(1, sum(ratio - 1 >= share for share in _SLOWER_BY))
        if cause and cell.host.id == cause.host and cause.rank in (None, cell.owner.rank):
            blamed.append(cell.position)
    return found | {
        "hosts": host_groups(found["hosts"]),
        "host_events": [asdict(each) for each in run.latest_events(_HOST_EVENTS, _MOST_EVENTS)],
        "states": [state.value for state in RankState],
        "cells": letters.decode(),
        "slower_by": _SLOWER_BY,
        "heat": heat.decode(),
        "blamed": blamed,
        "steps": _step_lines(run.timeline),
        "verdict": verdict and explain(verdict),
        "now": status.time,
    }


def rank(job: Job, status: JobStatus, query: Mapping[str, str]) -> Json:
    """One rank, named in the query by `rank` or by the `position` of one of its devices."""
    key = "rank" if "rank" in query else "position"
    wanted = query.get(key, "")
    for cell in cells(job):
        if str(cell.owner.rank if key == "rank" else cell.position) == wanted:
            break
    else:
        raise NotFound(f"job {status.job} has no {key} {wanted}.")
    is_involved = cell.owner.state in (RankState.HUNG, RankState.BLOCKED)
    return rank_json(cell.host, cell.owner, status.mesh) | {
        "position": cell.position,
        "coords": status.mesh.coords(cell.position),
        "topology": cell.host.topology,
        "accelerators": {each.index: vars(each) for each in cell.host.accelerators},
        "ratio": job.stragglers.ratios.get(cell.owner.rank),
        "stuck": status.stuck.message if status.stuck and is_involved else None,
    }


async def stack(run: JobRunner, query: Mapping[str, str]) -> Json:
    number = _rank_in(run.job, query)
    generation = run.job.record.generation
    stacks = [each for each in await run.stacks() if number in each.ranks]
    return {"text": explain_stacks(stacks), "generation": generation}


async def log(run: JobRunner, query: Mapping[str, str]) -> Json:
    """The end of a rank's output, as a terminal would show it."""
    generation = _number(query.get("generation", ""))
    request = LogRequest(run.job.record.run_id, _rank_in(run.job, query), generation)
    chunks = [each.chunk async for each in read_log(run, request)]
    data = b"".join(chunk.data for chunk in chunks)
    lines = data.decode(errors="replace").rstrip().split("\n")[-_MOST_LOG_LINES:]
    shown = (line.rstrip().rpartition("\r")[2] for line in lines)
    return {"text": Text.from_ansi("\n".join(shown)).plain, "generation": chunks[0].generation}


async def profile(run: JobRunner, query: Mapping[str, str]) -> bytes:
    pieces = take_profile(run, _rank_in(run.job, query), _PROFILED_STEPS)
    return b"".join([piece.chunk.data async for piece in pieces])


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 10 else None


def _rank_in(job: Job, query: Mapping[str, str]) -> int:
    wanted = query.get("rank", "")
    if (number := _number(wanted)) is not None and job.plan and number < job.plan.world_size:
        return number
    raise NotFound(f"job {job.record.job} has no rank {wanted}.")


def _step_lines(timeline: Timeline) -> list[list[tuple[float, int]]]:
    """For each generation that has made steps, some of them with their times."""
    between = defaultdict(list)
    for generation, time, step in timeline.steps.points:
        between[generation].append((time, step))
    return [
        [(each.stepped, steps.first), *between[each.generation], (steps.last_at, steps.last)]
        for each in timeline.chapters
        if each.stepped and (steps := each.steps)
    ]

"""What the page asks for: all of a job in brief, and one rank in full."""

from __future__ import annotations

from collections.abc import Mapping

from meshcoord_common.reports.ranks import RankState
from meshcoord_common.reports.status_json import Json, describe, host_groups, rank_json
from meshcoord_common.reports.verdict_text import explain
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.views.mesh_grid import cells
from meshcoord_protocol.errors import NotFound
from meshcoord_protocol.operator import JobStatus

_LETTERS = {state: ord("a") + index for index, state in enumerate(RankState)}


def overview(job: Job, status: JobStatus) -> Json:
    """The whole job. `cells` has a letter for each device: a is the first of `states`."""
    found, verdict = describe(status, with_ranks=False), status.verdict
    cause = verdict.cause if verdict and not verdict.suspects else None
    letters, blamed = bytearray(b"a" * (status.mesh.size if job.plan else 0)), []
    awaited = set(status.stuck.ranks if status.stuck else ())
    for cell in cells(job):
        letters[cell.position] = _LETTERS[cell.owner.state]
        if status.stuck:
            if cell.owner.rank in awaited:
                blamed.append(cell.position)
        elif cause and cell.host.id == cause.host and cause.rank in (None, cell.owner.rank):
            blamed.append(cell.position)
    return found | {
        "hosts": host_groups(found["hosts"]),
        "states": [state.value for state in RankState],
        "cells": letters.decode(),
        "blamed": blamed,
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
    return rank_json(cell.host, cell.owner, status.mesh) | {
        "position": cell.position,
        "coords": status.mesh.coords(cell.position),
        "topology": cell.host.topology,
        "accelerators": {each.index: vars(each) for each in cell.host.accelerators},
    }

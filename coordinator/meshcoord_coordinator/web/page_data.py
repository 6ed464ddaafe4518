"""What the page asks for: all of a job in brief, and one rank in full."""

from __future__ import annotations

from collections.abc import Mapping

from meshcoord_common.reports.status_json import Json, describe, host_groups, ranks_json
from meshcoord_common.reports.verdict_text import explain
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.views.mesh_grid import STATES, cells
from meshcoord_protocol.errors import NotFound
from meshcoord_protocol.operator import JobStatus

_LETTERS = {state: ord("a") + index for index, state in enumerate(STATES)}


def overview(job: Job, status: JobStatus) -> Json:
    """`cells` has a letter for each device, from a for the first of `states` on."""
    found, verdict = describe(status, with_ranks=False), status.verdict
    cause = verdict.cause if verdict and not verdict.suspects else None
    letters, blamed = bytearray(b"a" * (status.mesh.size if job.plan else 0)), []
    for cell in cells(job):
        letters[cell.position] = _LETTERS[cell.state]
        if cause and cell.host.id == cause.host and cause.rank in (None, cell.rank):
            blamed.append(cell.position)
    return found | {
        "hosts": host_groups(found["hosts"]),
        "states": STATES,
        "cells": letters.decode(),
        "blamed": blamed,
        "verdict": verdict and explain(verdict),
        "now": status.time,
    }


def rank(job: Job, status: JobStatus, query: Mapping[str, str]) -> Json:
    """The one that the query names, by its `rank` or by the `position` of one of its devices."""
    key = "rank" if "rank" in query else "position"
    wanted = query.get(key, "")
    if not (cell := next((c for c in cells(job) if str(getattr(c, key)) == wanted), None)):
        raise NotFound(f"job {status.job} has no {key} {wanted}.")
    of_host = ranks_json(cell.host, status.mesh, status.mode)
    return next(each for each in of_host if each["rank"] == cell.rank) | {
        "state": cell.state,
        "position": cell.position,
        "coords": status.mesh.coords(cell.position),
        "topology": cell.host.topology,
        "accelerators": {each.index: vars(each) for each in cell.host.accelerators},
    }

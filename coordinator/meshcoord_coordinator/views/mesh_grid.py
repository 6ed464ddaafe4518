"""A job's mesh with a cell for each device, as the page draws it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.views.status import host_view
from meshcoord_protocol.job import devices_of_worker
from meshcoord_protocol.operator import HostStage, HostState, HostView

# What a rank may be doing. The page has a colour for each.
STATES = (
    *("waiting", "starting", "started", "initializing", "initialized", "stalled", "stopping"),
    *("stopped", "finished", "unreachable", "lost", "victim", "suspect", "failed"),
)


class Cell(NamedTuple):
    position: int
    rank: int
    host: HostView
    state: str


def cells(job: Job) -> Iterator[Cell]:
    if not (plan := job.plan):
        return
    endings = _endings(job)
    for name in plan.host_ranks:
        host = host_view(job, name)
        reports = {worker.local_rank: worker.report for worker in host.workers}
        called = {worker.local_rank for worker in host.workers if worker.called_init}
        is_gone = host.state in (HostState.LOST, HostState.UNREACHABLE)
        usual = str(host.state if is_gone else host.stage or "waiting")
        for local_rank, rank in enumerate(plan.ranks_of(name)):
            report, state = reports.get(local_rank), usual if is_gone else endings.get(rank, usual)
            if state == HostStage.STARTED and (report or local_rank in called):
                state = "initialized" if report else "initializing"
            owned = devices_of_worker(plan.mode, local_rank, host.devices)
            planned = ((host.first_device or 0) + device for device in owned)
            for position in report.positions if report and report.positions else planned:
                if position < plan.mesh.size:
                    yield Cell(position, rank, host, state)


def _endings(job: Job) -> dict[int, str]:
    """For the ranks that have ended otherwise than their hosts' other ones."""
    endings: dict[int, str] = {}
    for status in job.host_progress.statuses.values():
        exits = status.exits
        for ranks, ending in ((exits.clean, "finished"), (exits.victims, "victim")):
            endings.update(dict.fromkeys(ranks, ending))
        endings.update(dict.fromkeys(exits.failed, "failed"))
    if (cause := job.record.cause) and (verdict := job.record.verdict):
        endings.update(dict.fromkeys(verdict.victims.first, "victim"))
        endings.update(dict.fromkeys(verdict.suspects.first, "suspect"))
        if cause.rank is not None and not (verdict.suspects or cause.lost_peer):
            endings[cause.rank] = "failed"
    return endings

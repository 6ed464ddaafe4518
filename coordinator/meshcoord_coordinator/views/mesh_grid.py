"""A job's mesh with a cell for each device, as the page draws it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from meshcoord_common.reports.ranks import RankView, RankViews
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.views.status import host_view
from meshcoord_protocol.operator import HostView


class Cell(NamedTuple):
    position: int
    host: HostView
    owner: RankView


def cells(job: Job) -> Iterator[Cell]:
    if not (plan := job.plan):
        return
    ranks = RankViews(plan.mode, job.record.generation, job.record.verdict, job.hang_check.stuck)
    for name in plan.host_ranks:
        host = host_view(job, name)
        for rank in ranks.of(host):
            for position in rank.positions:
                if position < plan.mesh.size:
                    yield Cell(position, host, rank)

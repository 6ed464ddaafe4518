"""The ranks whose own loss was the first to be NaN or infinite. A step later, every rank's is."""

from __future__ import annotations

from meshcoord_coordinator.core.transition import EventKind, Transition
from meshcoord_protocol.agent import Notice
from meshcoord_protocol.failure import Ranks
from meshcoord_protocol.stalls import NonFinite
from meshcoord_protocol.text import folded, named_ranks

# From the first report, which may be of a later step, until the earliest should have come too.
_GATHERING_SECONDS = 2.0


def on_report(transition: Transition) -> None:
    progress = transition.job.host_progress
    if not (transition.job.record.non_finite or progress.non_finite_due):
        progress.non_finite_due = transition.now + _GATHERING_SECONDS


def name_when_due(transition: Transition) -> None:
    """Once it is time, or the generation is about to be over."""
    job, progress = transition.job, transition.job.host_progress
    if progress.non_finite_due is None:
        return
    if transition.now < progress.non_finite_due and progress.unfinished and progress.unhalted:
        return
    progress.non_finite_due = None
    reports = {h: each.non_finite for h, each in progress.statuses.items() if each.non_finite}
    if not reports:
        return
    step = min(report.step for report in reports.values())
    hosts = sorted(host for host, report in reports.items() if report.step == step)
    ranks = sorted(rank for host in hosts for rank in reports[host].ranks)
    where = f"host {hosts[0]}" if len(hosts) == 1 else f"hosts {folded(hosts)}"
    message = (
        f"the loss became NaN or infinite in step {step}, first for {named_ranks(ranks)} on {where}"
    )
    lowest = Ranks.of(ranks).first
    transition.update(non_finite=NonFinite(step, lowest, tuple(hosts[: len(lowest)]), message))
    transition.log(EventKind.NON_FINITE, message)
    transition.send(filter(job.is_active, job.hosts), Notice(f"warning: {message}"))

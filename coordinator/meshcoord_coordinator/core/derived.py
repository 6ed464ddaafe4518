"""The parts of a job that aren't stored, because they follow from what is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from meshcoord_coordinator.core.barrier import Barrier
from meshcoord_coordinator.core.host_progress import HostProgress
from meshcoord_coordinator.core.hosts.addresses import came_by_several_routes, outside_addresses
from meshcoord_coordinator.core.hosts.drift import clock_warnings, drift
from meshcoord_coordinator.core.hosts.machines import first_on_each
from meshcoord_coordinator.core.state import Job, PlanFacts
from meshcoord_coordinator.placement.axis_spans import axis_spans
from meshcoord_protocol.agent import HostStatus, Stage
from meshcoord_protocol.job import Host
from meshcoord_protocol.storage import Plan


def derive(job: Job) -> None:
    """Fill them in: when a generation starts, and in the same way when a coordinator takes over."""
    if not (plan := job.plan):
        return
    if job.facts.basis != (basis := (plan, *job.hosts.values())):
        job.facts = _facts(job, plan, basis)
    job.barrier = Barrier(job.record.generation, plan.world_size)
    job.host_progress = HostProgress(filter(job.is_active, plan.host_ranks))
    for host in job.hosts.values():
        if host.finished == job.record.generation:
            job.host_progress.update(host.id, HostStatus(host.finished, Stage.FINISHED))
    if job.record.halt:
        # Without a halt, they can only have gone after finishing.
        job.host_progress.unfinished.update(job.record.retired)


def _facts(job: Job, plan: Plan, basis: object) -> PlanFacts:
    """Whatever this reads of the job must be in the basis, or it would go stale."""
    planned = [job.hosts[host] for host in plan.host_ranks if host in job.hosts]
    spans = axis_spans(plan, job.hosts)
    machines, sharing = first_on_each(planned)
    return PlanFacts(
        basis=basis,
        outside_addresses=outside_addresses(planned),
        addresses_are_doubtful=came_by_several_routes(planned),
        machines=machines,
        sharing=sharing,
        not_per_device=max((host.not_per_device for host in job.hosts.values()), default=""),
        other_roles=_other_roles(plan, planned),
        warnings=(
            *(span.warning for span in spans if span.warning),
            *drift(planned),
            *clock_warnings(planned),
        ),
    )


def _other_roles(plan: Plan, planned: Sequence[Host]) -> dict[str, tuple[int, int]]:
    if len({host.role for host in planned}) <= 1:
        return {}
    ranks: Counter[str] = Counter()
    before = {}
    for host in planned:
        before[host.id] = plan.ranks_of(host.id).start - ranks[host.role]
        ranks[host.role] += len(plan.ranks_of(host.id))
    return {host.id: (before[host.id], plan.world_size - ranks[host.role]) for host in planned}

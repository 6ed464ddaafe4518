"""What a host should be doing now. It depends on the job's state alone, so it can be repeated."""

from __future__ import annotations

from collections.abc import Sequence

from meshcoord_coordinator.core.failures.verdicts import truncate
from meshcoord_coordinator.core.hosts.addresses import route_to
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.wait_reasons import spare_reason, waiting_reason
from meshcoord_protocol.agent import Halt, Order, Prepare, Start, Wait
from meshcoord_protocol.failure import Verdict
from meshcoord_protocol.job import Assignment, Phase
from meshcoord_protocol.storage import Plan


def orders_for(job: Job, hosts: Sequence[str]) -> list[tuple[str, Order]]:
    record, plan = job.record, job.plan
    if not hosts:
        return []
    if record.outcome:
        return [(host, record.outcome) for host in hosts]
    verdict = record.verdict
    is_recent = verdict and verdict.cause.generation == record.generation - 1
    after = truncate(verdict) if verdict and is_recent else None
    if plan is None or record.phase is Phase.WAITING:
        # Made once for all, since finding the vacant slots goes through the whole plan.
        wait = Wait(waiting_reason(job), after, generation=record.generation)
        return [(host, wait) for host in hosts]
    halt = Halt(record.generation, record.halt, record.stop_at) if record.halt else None
    orders = ((host, _under_plan(job, plan, host, halt, after)) for host in hosts)
    return [(host, order) for host, order in orders if order]


def _under_plan(
    job: Job, plan: Plan, host: str, halt: Halt | None, after: Verdict | None
) -> Order | None:
    record = job.record
    if not job.is_active(host):
        return Wait(spare_reason(job, host), after, is_spare=True, generation=record.generation)
    if halt:
        return halt

    host_rank = plan.host_ranks[host]
    address = job.facts.outside_addresses.get(host, job.hosts[host].address)
    if record.rendezvous is None:
        return Prepare(record.generation, address) if host_rank == 0 else None
    before, in_all = job.facts.other_roles.get(host, (0, 0))
    assignment = Assignment(
        generation=record.generation,
        mesh=plan.mesh,
        mode=plan.mode,
        host_rank=host_rank,
        hosts=len(plan.slots),
        first_device=plan.first_devices[host_rank],
        devices=plan.slots[host_rank].devices,
        address=address,
        rendezvous=record.rendezvous,
        restarts=record.restarts,
        accelerators=job.hosts[host].accelerator_indices,
        mesh_was_replaced=record.layout.mesh is not None,
        not_per_device=job.facts.not_per_device,
        other_roles_before=before,
        other_roles=in_all,
        route=route_to(record.rendezvous, job.hosts[host], address, plan.world_size),
        address_is_doubtful=job.facts.addresses_are_doubtful,
    )
    return Start(assignment, after, job.facts.warnings)

"""A job as operators see it."""

from collections.abc import Iterator

from meshcoord_coordinator.core.reasons import reason
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.topology import natural
from meshcoord_coordinator.core.verdicts import brief
from meshcoord_protocol.job import Phase
from meshcoord_protocol.operator import HostState, HostView, JobStatus


def summary(job: Job) -> JobStatus:
    record = job.record
    return JobStatus(
        job=record.job,
        run_id=record.run_id,
        phase=record.phase,
        generation=record.generation,
        restarts=record.restarts,
        spec=record.spec,
        mesh=job.plan.mesh if job.plan else record.spec.mesh,
        digest=job.plan.digest if job.plan else "",
        reason=reason(job),
        verdict=record.verdict and brief(record.verdict),
        progress=job.roll.progress if record.phase is not Phase.WAITING else None,
        mode=job.plan.mode if job.plan else record.spec.mode,
    )


def host_views(job: Job) -> Iterator[HostView]:
    others = set(job.hosts)
    if job.plan:
        for slot, first_device in zip(job.plan.slots, job.plan.first_devices, strict=True):
            others.discard(slot.host)
            host, status = job.hosts.get(slot.host), job.roll.statuses.get(slot.host)
            current = status and status.generation == job.record.generation
            yield HostView(
                id=slot.host,
                state=_state(job, slot.host, HostState.ACTIVE),
                topology=host.topology if host else "",
                devices=slot.devices,
                first_device=first_device,
                workers=status.workers if status and current else (),
                accelerators=host.accelerators if host else (),
                host_rank=job.plan.host_ranks[slot.host],
            )
    for name in sorted(others, key=natural):
        host = job.hosts[name]
        benched = HostState.SET_ASIDE if job.doubt_about(host) else HostState.SPARE
        state = _state(job, name, benched if job.plan else HostState.WAITING)
        yield HostView(name, state, host.topology, host.devices, None, (), host.accelerators)


def _state(job: Job, host: str, when_present: HostState) -> HostState:
    if host not in job.hosts:
        return HostState.LOST
    if host in job.absent:
        return HostState.UNREACHABLE
    return HostState.DRAINING if job.hosts[host].agent_id in job.record.drained else when_present

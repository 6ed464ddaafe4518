"""A job as operators see it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from meshcoord_coordinator.core.failures.verdicts import truncate
from meshcoord_coordinator.core.hosts.selection import why_set_aside
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.validation import checked_workers
from meshcoord_coordinator.core.wait_reasons import reason
from meshcoord_coordinator.placement.topology import natural
from meshcoord_coordinator.views.snapshots import snapshot_status
from meshcoord_protocol.failure import Exits
from meshcoord_protocol.job import FeatureOff, Phase
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.operator import HostStage, HostState, HostView, JobStatus
from meshcoord_protocol.text import one_line

_MOST = 64


def summary(job: Job, now: float) -> JobStatus:
    record, check = job.record, job.hang_check
    progress = job.host_progress.progress if record.phase is not Phase.WAITING else None
    return JobStatus(
        job=record.job,
        run_id=record.run_id,
        phase=record.phase,
        generation=record.generation,
        restarts=record.restarts,
        spec=record.spec,
        mesh=reported_mesh(job) or (job.plan or record.spec).mesh,
        digest=job.plan.digest if job.plan else "",
        reason=reason(job),
        verdict=record.verdict and truncate(record.verdict),
        progress=progress,
        step_age=now - job.host_progress.progress_at if progress else None,
        patience=None
        if job.gathering.give_up_at is None
        else max(0.0, job.gathering.give_up_at - now),
        stuck=check.stuck and replace(check.stuck, seconds=now - check.stuck_since),
        stragglers=job.stragglers.named,
        backs_off=job.gathering.backoff_ends is not None,
        mode=job.plan.mode if job.plan else record.spec.mode,
        snapshot=snapshot_status(job),
        restored=record.restored,
        non_finite=record.non_finite,
        features_off=_features_off(job),
    )


def _features_off(job: Job) -> tuple[FeatureOff, ...]:
    """Each with the first of its hosts, and the reason that the very first gives."""
    whys: dict[str, str] = {}
    hosts = defaultdict(list)
    for host, status in job.host_progress.statuses.items():
        for off in status.features_off:
            whys.setdefault(off.feature, off.why)
            hosts[off.feature].append(host)
    return tuple(
        FeatureOff(one_line(name), one_line(why), tuple(sorted(hosts[name], key=natural)[:_MOST]))
        for name, why in list(whys.items())[:_MOST]
    )


def host_views(job: Job, with_ranks: bool = True) -> Iterator[HostView]:
    """The plan's hosts in rank order, then the others."""
    planned = job.plan.host_ranks if job.plan else {}
    for name in (*planned, *sorted(job.hosts.keys() - planned, key=natural)):
        yield host_view(job, name, with_ranks)


def host_states(job: Job) -> Iterator[HostState]:
    planned = job.plan.host_ranks if job.plan else {}
    return (_state(job, name) for name in job.hosts.keys() | planned)


def host_view(job: Job, name: str, with_ranks: bool = True) -> HostView:
    host, plan = job.hosts.get(name), job.plan
    accelerators = host.accelerators if host and with_ranks else ()
    if not plan or name not in plan.host_ranks:
        assert host
        state = _state(job, name)
        return HostView(name, state, host.topology, host.devices, None, (), accelerators)

    index = plan.host_ranks[name]
    status = job.host_progress.statuses.get(name) if with_ranks else None
    is_current = status and status.generation == job.record.generation
    return HostView(
        id=name,
        state=_state(job, name),
        topology=host.topology if host else "",
        devices=plan.slots[index].devices,
        first_device=plan.first_devices[index],
        workers=checked_workers(name, job.host_progress, plan) if is_current else (),
        accelerators=accelerators,
        host_rank=index,
        stage=_stage(job, name),
        exits=status.exits if status else Exits(),
    )


def reported_mesh(job: Job) -> Mesh | None:
    """Workers know best: init(mesh=) may have replaced the default."""
    if not job.plan:
        return None
    progress = job.host_progress
    hosts = (host for host, each in progress.statuses.items() if each.initialized)
    workers = (worker for host in hosts for worker in checked_workers(host, progress, job.plan))
    return next((worker.report.mesh for worker in workers if worker.report), None)


def _state(job: Job, host: str) -> HostState:
    if host not in job.hosts:
        return HostState.DRAINED if host in job.record.drained_hosts else HostState.LOST
    if host in job.contact.absent:
        return HostState.UNREACHABLE
    if job.hosts[host].agent_id in job.record.drained:
        return HostState.DRAINING
    if job.hosts[host].unkillable:
        return HostState.SET_ASIDE
    if not job.plan:
        return HostState.WAITING
    if host in job.plan.host_ranks:
        return HostState.ACTIVE
    return HostState.SET_ASIDE if why_set_aside(job, job.hosts[host]) else HostState.SPARE


def _stage(job: Job, host: str) -> HostStage | None:
    host_progress, record = job.host_progress, job.record
    if record.outcome:
        return HostStage.FINISHED if record.phase is Phase.SUCCEEDED else HostStage.STOPPED
    if not job.is_active(host):
        return None
    if host not in host_progress.unfinished:
        return HostStage.FINISHED
    if record.halt:
        return HostStage.STOPPING if host in host_progress.unhalted else HostStage.STOPPED
    if host in host_progress.unstarted:
        return HostStage.STARTING
    if host in host_progress.stalled:
        return HostStage.STALLED
    return HostStage.STARTED if host in host_progress.uninitialized else HostStage.INITIALIZED

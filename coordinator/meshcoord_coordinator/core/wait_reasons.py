"""What a job waits for, in the words that agents, `status` and the log all use."""

from meshcoord_coordinator.core.hosts.drift import drift
from meshcoord_coordinator.core.hosts.selection import why_set_aside
from meshcoord_coordinator.core.state import Job, WaitingFor
from meshcoord_coordinator.core.validation import checked_workers
from meshcoord_protocol.job import Host, Phase
from meshcoord_protocol.storage import Slot
from meshcoord_protocol.text import count, folded, listed, named_ranks


def reason(job: Job) -> str:
    record = job.record
    if record.outcome:
        return record.outcome.message
    if job.disk.outcome:
        return "writing its last snapshot to disk, and will then end"
    if job.catch_up:
        return (
            "catching up from the agents, as the store is behind them: they have reached "
            f"generation {job.catch_up.generation}"
        )
    if record.phase is Phase.WAITING:
        return waiting_reason(job)
    if record.halt and job.host_progress.unheld and job.host_progress.held_at is not None:
        return f"waiting for {folded(job.host_progress.unheld)} to agree on a step at which to stop"
    if record.halt:
        return f"waiting for workers to exit on {folded(job.host_progress.unhalted)}"
    if overdue := list(filter(job.is_active, job.contact.overdue)):
        return f"waiting for {folded(overdue)} to be in contact again, as nothing could take over"
    if record.phase is Phase.STARTING:
        return f"waiting for workers to start on {folded(job.host_progress.unstarted)}"
    if absent := list(filter(job.is_active, job.contact.absent)):
        return f"waiting up to {job.host_timeout:g} s for {folded(absent)} to be in contact again"
    # What our own barriers know is more exact than a stack.
    if (stuck := job.hang_check.stuck) and (stuck.operation or not job.barrier.open_names):
        return stuck.message
    if job.host_progress.stalled:
        why = ", as a rank is in a debugger" if job.hang_check.saw_debugger else ""
        return f"waiting for a step on {folded(job.host_progress.stalled)}{why}"
    if names := job.barrier.open_names:
        late = _whom(job, job.barrier.latecomers)
        return f"waiting at barrier {listed(list(map(repr, names)))} for {late}"
    return _init_reason(job) if job.host_progress.uninitialized else ""


def _init_reason(job: Job) -> str:
    assert job.plan
    inside: list[int] = []
    outside: list[int] = []
    for host in job.host_progress.uninitialized:
        first = job.plan.ranks_of(host).start
        workers = checked_workers(host, job.host_progress, job.plan)
        for worker in (worker for worker in workers if not worker.report):
            (inside if worker.called_init else outside).append(first + worker.local_rank)
    if inside and outside:
        return f"waiting in init() for {_whom(job, outside)} to call it"
    return f"waiting for init() to return in {_whom(job, inside)}" if inside else ""


def _whom(job: Job, ranks: list[int]) -> str:
    assert job.plan
    return f"{named_ranks(ranks)} on {folded(set(map(job.plan.host_of, ranks)))}"


def waiting_reason(job: Job) -> str:
    """The text for why the latest decision was not to start."""
    spec = job.record.spec
    names = f" ({listed(job.hosts)})" if job.hosts else ""
    joined = f"{len(job.hosts)} of {spec.nnodes + (0 if job.plan else spec.spares)} joined{names}"
    if spec.is_elastic:
        joined = f"{len(job.hosts)} joined{names}, and it takes {spec.min_nodes} to {spec.nnodes}"
    match job.gathering.waiting_for:
        case WaitingFor.BACKOFF:
            return (
                f"waiting {job.record.backoff:g} s before generation {job.record.generation}, "
                f"after {job.record.failures_in_a_row} failures with no progress between them"
            )
        case WaitingFor.CHECK:
            return f"checking {count(len(job.hosts), 'host')}"
        case WaitingFor.WHOLE_TPU_SLICES:
            what = "for every host of each TPU slice, as a slice only works whole"
        case WaitingFor.LAST_CALL:
            what = f"{spec.last_call:g} s in case more hosts join"
        case WaitingFor.OTHER_MACHINES:
            what = f"for {folded(job.missing_hosts)}, so as to have one host on each machine"
        case WaitingFor.SIZE_THAT_FITS:
            what = f"for more hosts, as {job.record.wanted.mesh.need()}"
        case WaitingFor.REPLACEMENTS:
            what = _replacements(job)
        case WaitingFor.MORE_HOSTS:
            missing = max(1, spec.fewest_hosts - job.hosts_at_hand)
            what = f"for {count(missing, 'more host')}"
            joined += _obstacles(job)
    if unkillable := job.unkillable_in_contact:
        joined += f", but the old workers on {listed(unkillable)} can't be killed"
    return f"waiting {what}: {joined}"


def _replacements(job: Job) -> str:
    assert job.plan
    vacant = [s for s in job.plan.slots if not _can_be_kept(job, s)]
    slots = listed([f"{slot.host} with {count(slot.devices, 'device')}" for slot in vacant])
    return f"for {count(len(vacant), 'host')} to replace {slots}"


def _obstacles(job: Job) -> str:
    spec, text = job.record.spec, ""
    if job.contact.absent:
        text += f", but {listed(job.contact.absent)} can't be reached"
    if missing := job.missing_hosts:
        text += f". Missing: {folded(missing)}"
    first = next(iter(job.hosts.values()), None)
    if first and not spec.is_elastic and not spec.mesh.fits(even := first.devices * spec.nnodes):
        text += f". Note that {spec.mesh.need()}, and hosts all like {first.id} would give {even}"
    return text


def spare_reason(job: Job, host: str) -> str:
    name, spec = job.record.job, job.record.spec
    if why := job.hosts[host].unkillable:
        return f"job {name} goes on without {host}: {why}"
    if why := why_set_aside(job, job.hosts[host]):
        return f"{host} is set aside, as a spare of last resort: {why}"
    text = f"job {name} has all its hosts; {host} waits as a spare"
    if job.plan and len(job.plan.slots) < spec.nnodes:
        text = f"{host} waits as a spare, until job {name} can grow to a size that its mesh allows"
    if job.contact.absent:
        text += (
            f". It will take over if {listed(job.contact.absent)} can't be reached for much longer"
        )
    if text_of_drift := "; ".join(drift_from_plan(job, job.hosts[host])):
        text += f". Note that {text_of_drift}"
    return text


def drift_from_plan(job: Job, host: Host) -> list[str]:
    first = job.hosts.get(job.plan.slots[0].host) if job.plan else None
    return drift([first, host]) if first else []


def _can_be_kept(job: Job, slot: Slot) -> bool:
    host = job.hosts.get(slot.host)
    return host is not None and host.devices == slot.devices and not host.unkillable

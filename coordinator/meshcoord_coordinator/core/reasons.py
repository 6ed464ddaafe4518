"""What a job waits for, in the words that agents, `status` and the log all use."""

from meshcoord_coordinator.core.drift import drift
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.topology import natural
from meshcoord_protocol.job import Host, Phase
from meshcoord_protocol.wording import count, listed


def reason(job: Job) -> str:
    record = job.record
    if record.outcome:
        return record.outcome.message
    if record.phase is Phase.WAITING:
        return waiting_reason(job)
    if record.halt:
        return f"waiting for workers to exit on {_names(job.roll.unhalted)}"
    if record.phase is Phase.STARTING:
        return f"waiting for workers to start on {_names(job.roll.unstarted)}"
    return ""


def waiting_reason(job: Job) -> str:
    spec = job.record.spec
    joined = f"{len(job.hosts)} of {spec.nnodes} joined ({listed(job.hosts)})"
    if len(job.hosts) >= spec.nnodes and any(host.tpu for host in job.hosts.values()):
        return f"waiting for every host of each TPU slice, as a slice only works whole: {joined}"
    if job.plan:
        vacant = [s for s in job.plan.slots if s.host not in job.hosts or _resized(job, s.host)]
        slots = listed([f"{s.host} with {count(s.devices, 'device')}" for s in vacant])
        return f"waiting for {count(len(vacant), 'host')} to replace {slots}: {joined}"

    missing = max(1, spec.nnodes - len(job.hosts) + len(job.absent))
    text = f"waiting for {count(missing, 'more host')}: {joined}"
    if job.absent:
        text += f", but {listed(job.absent)} can't be reached"
    first = next(iter(job.hosts.values()), None)
    if first and not spec.mesh.fits(even := first.devices * spec.nnodes):
        text += f". Note that {spec.mesh.need()}, and hosts all like {first.id} would give {even}"
    return text


def spare_reason(job: Job, host: str) -> str:
    text = f"job {job.record.job} has all its hosts; {host} waits as a spare"
    if job.absent:
        text += f". It will take over if {listed(job.absent)} can't be reached for much longer"
    if text_of_drift := "; ".join(drift_from_plan(job, job.hosts[host])):
        text += f". Note that {text_of_drift}"
    return text


def drift_from_plan(job: Job, host: Host) -> list[str]:
    first = job.hosts.get(job.plan.slots[0].host) if job.plan else None
    return drift([first, host]) if first else []


def _resized(job: Job, host: str) -> bool:
    assert job.plan
    return job.hosts[host].devices != job.plan.slots[job.plan.host_ranks[host]].devices


def _names(hosts: set[str]) -> str:
    return listed(sorted(hosts, key=natural))

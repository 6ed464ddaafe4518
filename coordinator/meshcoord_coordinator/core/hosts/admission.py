"""Whether an agent may join a job, and under which id."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from meshcoord_coordinator.core.hosts.drift import drift
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.placement.plan import could_fit, explain_misfit
from meshcoord_protocol.agent import Join, Refusal
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Host
from meshcoord_protocol.limits import MAX_HOSTS, MAX_NAME_LENGTH, check_range
from meshcoord_protocol.rules.compatibility import check_mode, check_spec
from meshcoord_protocol.text import count


def admit(job: Job, join: Join) -> Host:
    """The host as the job will know it. Raises UsageError to refuse it."""
    host = join.host
    if host.id in job.hosts and not job.is_member(host) and not join.id_is_explicit:
        host = _with_suffix(job, host)
    # A member may have workers. Whatever has changed since it joined is no reason to end them.
    if not job.is_member(host):
        _check_settings(job, join)
        _check_devices(job, host)
        _check_identity(job, host)
        _check_traits(job, host)
    return host


def order_to_leave(join: Join, refusal: UsageError) -> Refusal | None:
    """The order for a refused agent that the job has gone on without.

    It may still have workers, and an agent ends those for an order, but not for an error.
    """
    return Refusal(str(refusal)) if join.run_id else None


def _check_settings(job: Job, join: Join) -> None:
    name, host = job.record.job, join.host
    if join.spec != job.record.spec and (differences := join.spec.differences(job.record.spec)):
        lines = (
            f"  {flag} is {ours} here, {theirs} in the job" for flag, ours, theirs in differences
        )
        raise UsageError(
            f"job {name} was submitted with other settings:\n" + "\n".join(lines) + "\n"
            f"Use the same flags, choose another --job, or end it: coordinator stop {name}"
        )
    if not could_fit(join.spec, host.devices):
        raise UsageError(explain_misfit(join.spec.mesh, [host.devices] * join.spec.nnodes))
    check_spec(join.spec)
    check_mode(join.spec, job.record.wanted.mode, host.devices, host.not_per_device)


def _check_devices(job: Job, host: Host) -> None:
    """Refuse a host that shows fewer devices than its peers, since one may have failed."""
    if not host.devices_are_detected:
        return
    if job.plan and any(slot.devices == host.devices for slot in job.plan.slots):
        return
    # Before there is a plan, all hosts whose devices were detected show as many.
    peers = _planned_hosts(job) if job.plan else job.hosts.values()
    peer = next((each for each in peers if each.devices_are_detected), None)
    if peer and host.devices < peer.devices:
        raise UsageError(shortfall(host, peer))


def _check_identity(job: Job, host: Host) -> None:
    name, absent = job.record.job, job.contact.absent
    if (holder := job.hosts.get(host.id)) and holder.id not in absent:
        raise UsageError(
            f"host id {host.id} is held in job {name} by a live agent at {holder.address}.\n"
            "Stop that agent, or choose another --host-id."
        )
    if not holder and len(job.hosts) >= MAX_HOSTS:
        raise UsageError(f"job {name} already has {MAX_HOSTS} hosts, which is the limit.")
    if host.node_rank is not None:
        check_range("--node-rank", host.node_rank, 0, job.record.spec.nnodes - 1)
        holder = job.hosts.get(job.contact.node_ranks.get(host.node_rank, ""))
        if holder and holder.node_rank == host.node_rank and holder.id not in absent:
            raise UsageError(f"--node-rank {host.node_rank} is taken by host {holder.id}.")


def _check_traits(job: Job, host: Host) -> None:
    # Until the job starts it can't be told who is odd. See `odd_hosts`.
    if job.plan and (host.strict or job.record.strict):
        peers = itertools.chain(_planned_hosts(job), job.hosts.values())
        peer = next((each for each in peers if each.id != host.id), None)
        if peer and host.traits != peer.traits:
            raise UsageError(_unlike(host, peer))


def _planned_hosts(job: Job) -> Iterator[Host]:
    """The plan's hosts that are still here, in rank order, which a new coordinator knows too."""
    assert job.plan
    return (job.hosts[name] for name in job.plan.host_ranks if name in job.hosts)


def odd_hosts(job: Job) -> Iterator[tuple[str, str]]:
    """Under --strict, each host that differs from the most, and why it is refused."""
    hosts = list(job.hosts.values())
    if any(host.strict for host in hosts):
        [(usual, _)] = Counter(host.traits for host in hosts).most_common(1)
        peer = next(host for host in hosts if host.traits == usual)
        yield from ((host.id, _unlike(host, peer)) for host in hosts if host.traits != usual)


def _unlike(host: Host, peer: Host) -> str:
    lines = "".join(f"\n  {line}" for line in drift([peer, host]))
    return f"host {host.id} isn't like the job's other hosts, and --strict is set:{lines}"


def detected_hosts(job: Job) -> Iterator[Host]:
    return (host for host in job.hosts.values() if host.devices_are_detected)


def shortfall(host: Host, peer: Host) -> str:
    return (
        f"host {host.id} shows {count(host.devices, 'device')}, but {peer.id} shows "
        f"{peer.devices}. One may have failed.\nIf it is meant to bring fewer, say so with "
        f"--devices-per-host {host.devices}."
    )


def _with_suffix(job: Job, host: Host) -> Host:
    stem = host.id[: MAX_NAME_LENGTH - len(f"-{MAX_HOSTS}")]
    ids = (f"{stem}-{number}" for number in itertools.count(2))
    # An agent that missed its Welcome finds its own entry again.
    free = (id for id in ids if job.hosts.get(id, host).agent_id == host.agent_id)
    return replace(host, id=next(free))

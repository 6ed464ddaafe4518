"""Agents that share a machine, as when a scheduler has started several tasks on each node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable

from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.placement.topology import natural
from meshcoord_protocol.job import Host

_ADVICE = "Start one agent on each machine. Under Slurm, that is --ntasks-per-node=1"
_LOCALHOST = ("127.0.0.1", "::1")


def spread_out(hosts: Iterable[Host], planned: Container[str], wanted: int) -> list[Host]:
    """At least `wanted` of them, with the fewest on any one machine. The planned ones stay."""
    seen: Counter[str] = Counter()
    staying, turns = [], []
    for host in sorted(hosts, key=lambda host: (host.id not in planned, natural(host.id))):
        seen[machine := host.machine or host.id] += 1
        if host.id in planned or host.node_rank is not None:
            staying.append(host)
        else:
            turns.append((seen[machine], host))
    needed = sorted(turn for turn, _ in turns)[: max(0, wanted - len(staying))]
    return staying + [host for turn, host in turns if turn <= max(needed, default=1)]


def first_on_each(hosts: Iterable[Host]) -> tuple[dict[str, str], tuple[str, ...]]:
    """The first host on each machine, and two that share one, if any do."""
    first: dict[str, str] = {}
    sharing: tuple[str, ...] = ()
    for host in hosts:
        if host.machine and first.setdefault(host.machine, host.id) != host.id:
            sharing = sharing or (first[host.machine], host.id)
    return first, sharing


def may_get_other_machines(job: Job) -> bool:
    """Whether the launch seems to be meant for more than the one machine."""
    hosts = job.hosts.values()
    is_local = all(host.coordinator_address in _LOCALHOST for host in hosts)
    return not is_local or len({host.machine for host in hosts}) > 1


def warning_about(job: Job, spare: Host) -> str:
    """What is amiss, if the job has a spare only because it has several agents on a machine."""
    machines, sharing = job.facts.machines, job.facts.sharing
    if sharing and spare.machine and spare.machine not in machines:
        return (
            f"{' and '.join(sharing)} run on one machine, while that of {spare.id} idles. {_ADVICE}"
        )
    if spare.machine in machines and len(machines) > 1:
        return (
            f"{spare.id} has nothing to run: {machines[spare.machine]} is on its machine. {_ADVICE}"
        )
    return ""

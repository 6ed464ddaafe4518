"""What any source can tell us of a cluster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Cluster:
    source: str
    # The host ids, by index. Empty if the source doesn't say how many there are.
    hosts: tuple[str, ...]
    # Ours. None if the source doesn't say.
    index: int | None
    # Unique to this run, for a scheduler that numbers its runs.
    job: str = ""
    # The name or IP of the machine with index 0.
    first_machine: str = ""
    # By index; empty if the source doesn't say.
    devices: tuple[int, ...] = ()
    # Ours, if `hosts` doesn't give it.
    host_id: str = ""
    topology: str = ""
    # The name of our machine, where several of the hosts may share one.
    machine: str = ""
    # All the hosts are known to share it.
    is_one_machine: bool = False
    # False where we are one process that can see a whole allocation, as in a batch script.
    runs_everywhere: bool = True
    # What to set if something that is needed is missing.
    advice: str = ""


def distinct(machines: Iterable[str]) -> tuple[str, ...]:
    """Host ids for agents of which some may share a machine."""
    seen: Counter[str] = Counter()
    ids = []
    for machine in machines:
        seen[machine] += 1
        ids.append(machine if seen[machine] == 1 else f"{machine}-{seen[machine]}")
    return tuple(ids)

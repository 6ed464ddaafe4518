"""The CPUs near each worker's accelerator, for --numa-binding."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

SYSTEM = Path("/sys/devices/system")

_SHARED = {
    "exclusive": "topology/thread_siblings_list",
    "core-complex": "cache/index3/shared_cpu_list",
}


def cpus_for(mode: str, nodes: Sequence[int | None], ours: Sequence[int]) -> set[int]:
    """The CPUs near a worker's accelerators, or none if the machine doesn't tell.

    `nodes` has the NUMA node of each of the host's accelerators, and `ours` says which the worker
    owns.
    """
    return {cpu for index in ours for cpu in _near(mode, nodes, index)}


def _near(mode: str, nodes: Sequence[int | None], index: int) -> set[int]:
    allowed = os.sched_getaffinity(0)
    cpus = _read(f"node/node{nodes[index]}/cpulist") & allowed
    if mode == "node" or not cpus:
        return cpus
    if mode == "socket":
        return (_read(f"cpu/cpu{min(cpus)}/topology/core_siblings_list") & allowed) | cpus

    found = {frozenset(_read(f"cpu/cpu{cpu}/{_SHARED[mode]}") & cpus or cpus) for cpu in cpus}
    groups = sorted(found, key=min)
    turn, sharers = nodes[:index].count(nodes[index]), nodes.count(nodes[index])
    if mode == "core-complex" or len(groups) < sharers:
        return set(sorted(groups, key=len, reverse=True)[turn % len(groups)])
    start, end = (len(groups) * each // sharers for each in (turn, turn + 1))
    return {cpu for core in groups[start:end] for cpu in core}


def _read(name: str) -> set[int]:
    """A list such as 0-3,8."""
    try:
        spans = [span.split("-") for span in (SYSTEM / name).read_text().strip().split(",")]
        return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
    except (OSError, ValueError):
        return set()

"""The settings of XRT, the runtime that PyTorch/XLA had before PJRT.

XRT let one variable silently override another. We refuse them if they disagree.
"""

from __future__ import annotations

import re
from collections import Counter

from meshcoord_common.schedulers.cluster import Cluster, distinct
from meshcoord_common.schedulers.variables import Variables, device_count, number
from meshcoord_protocol.errors import UsageError

_ADDRESS = r"(?:grpc://)?(?P<host>[\w.-]+):[0-9]{1,5}"
_WORKER = r"(?P<name>\w+)(?::(?P<task>[0-9]{1,5}))?"
_FORMS = {
    "XRT_TPU_CONFIG": (
        rf"(?P<name>\w+);(?P<task>[0-9]{{1,5}});{_ADDRESS}",
        "tpu_worker;0;HOST:8470",
    ),
    "XRT_WORKERS": (rf"{_WORKER};{_ADDRESS}", "localservice:0;grpc://HOST:40934"),
    "XRT_LOCAL_WORKER": (_WORKER, "localservice:0"),
    "XRT_DEVICE_MAP": (
        r"(?P<kind>TPU|GPU|CPU):[0-9]+;/job:(?P<name>\w+)/replica:0/task:(?P<task>[0-9]{1,5})"
        r"/device:(?:TPU|XLA_GPU|XLA_CPU):[0-9]+",
        "GPU:0;/job:localservice/replica:0/task:0/device:XLA_GPU:0",
    ),
}

_Worker = tuple[str, int]


def detect(variables: Variables) -> Cluster | None:
    if variables.get("PJRT_DEVICE"):  # It turns XRT off.
        return None
    counts = {kind: device_count(variables, f"{kind}_NUM_DEVICES") for kind in ("TPU", "GPU")}
    tpus, workers = _entries(variables, "XRT_TPU_CONFIG"), _entries(variables, "XRT_WORKERS")
    mapped = _entries(variables, "XRT_DEVICE_MAP")
    if not (tpus or workers or mapped or any(counts.values())):
        return None
    if counts["GPU"] and (tpus or counts["TPU"]):
        other = "XRT_TPU_CONFIG" if tpus else "TPU_NUM_DEVICES"
        raise UsageError(f"GPU_NUM_DEVICES and {other} are both set. Keep one kind of device.")
    if tpus and workers and len(tpus) != len(workers):
        raise UsageError(
            f"XRT_TPU_CONFIG has {len(tpus)} hosts, but XRT_WORKERS has {len(workers)}."
        )

    listed_in = "XRT_TPU_CONFIG" if tpus else "XRT_WORKERS"
    machines = {_worker(entry): entry["host"] for entry in tpus or workers}
    if len(machines) < len(tpus or workers):
        raise UsageError(f"{listed_in} names a worker twice. Give each host its own task number.")
    machines = machines or {("localservice", 0): "localhost"}
    if number(variables, "XRT_SHARD_WORLD_SIZE", 1) not in (None, len(machines)):
        raise UsageError(
            f"XRT_SHARD_WORLD_SIZE is {variables['XRT_SHARD_WORLD_SIZE']}, but must be the number "
            f"of hosts in {listed_in}, which is {len(machines)}."
        )
    if tpus:
        counts["TPU"] = counts["TPU"] or 8
    return Cluster(
        source="the XRT variables",
        hosts=distinct(machines.values()),
        index=_index(variables, list(machines)),
        first_machine=next(iter(machines.values())),
        devices=_devices(list(machines), counts, [] if tpus else mapped),
        advice="Set XRT_LOCAL_WORKER or XRT_HOST_ORDINAL.",
    )


def _entries(variables: Variables, name: str) -> list[re.Match[str]]:
    pattern, example = _FORMS[name]
    matches = []
    for entry in filter(None, map(str.strip, variables.get(name, "").split("|"))):
        if not (match := re.fullmatch(pattern, entry)):
            raise UsageError(f"{name} has the entry {entry!r}, but each must be like {example}.")
        matches.append(match)
    return matches


def _worker(entry: re.Match[str]) -> _Worker:
    return entry["name"], int(entry["task"] or 0)


def _index(variables: Variables, workers: list[_Worker]) -> int | None:
    if (ordinal := number(variables, "XRT_HOST_ORDINAL", 0, len(workers) - 1)) is not None:
        return ordinal
    for entry in _entries(variables, "XRT_LOCAL_WORKER"):
        if _worker(entry) not in workers:
            raise UsageError(f"XRT_LOCAL_WORKER is {entry[0]!r}, but must be a listed NAME:TASK.")
        return workers.index(_worker(entry))
    return 0 if len(workers) == 1 else None


def _devices(
    workers: list[_Worker], counts: dict[str, int | None], mapped: list[re.Match[str]]
) -> tuple[int, ...]:
    for entry in mapped:
        if _worker(entry) not in workers:
            raise UsageError(f"XRT_DEVICE_MAP has {entry[0]!r}, whose task isn't in XRT_WORKERS.")
    # Every XRT worker has a CPU device too. That counts only where there is nothing else.
    for kind in ("TPU", "GPU", "CPU"):
        tally = Counter(_worker(entry) for entry in mapped if entry["kind"] == kind)
        by_map, each = tuple(tally[worker] for worker in workers), counts.get(kind)
        if each and tally and set(by_map) != {each}:
            raise UsageError(
                f"{kind}_NUM_DEVICES is {each} for each host, "
                f"but XRT_DEVICE_MAP gives {list(by_map)}."
            )
        if tally and not all(by_map):
            raise UsageError(f"XRT_DEVICE_MAP must give every task in XRT_WORKERS a {kind} device.")
        if each or tally:
            return (each,) * len(workers) if each else by_map
    return ()

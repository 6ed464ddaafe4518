"""The variables that describe a TPU slice, or several."""

from __future__ import annotations

import math
import re

from meshcoord_common.schedulers import kubernetes
from meshcoord_common.schedulers.cluster import Cluster, distinct
from meshcoord_common.schedulers.variables import Variables, number, required
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import MAX_HOSTS

_TWO_DEVICES_A_CHIP = ("v2-", "v3-", "tpu7x-")


def detect(variables: Variables) -> Cluster | None:
    if not (names := hostnames(variables)):
        return None
    slices = number(variables, "MEGASCALE_NUM_SLICES", 1, MAX_HOSTS // len(names)) or 1
    ours = required(variables, "MEGASCALE_SLICE_ID", 0, slices - 1) if slices > 1 else 0
    worker = required(variables, "TPU_WORKER_ID", 0, len(names) - 1) if len(names) > 1 else 0
    hosts, first = distinct(names), names[0]
    if slices > 1:
        # Only our own slice's hosts are named, so all get names that every host can work out.
        hosts = tuple(f"slice{s}-worker{w}" for s in range(slices) for w in range(len(names)))
        first = variables.get("MEGASCALE_COORDINATOR_ADDRESS", "").partition(":")[0]
    chips = read_bounds(variables, "TPU_CHIPS_PER_HOST_BOUNDS")
    each = 2 if variables.get("TPU_ACCELERATOR_TYPE", "").startswith(_TWO_DEVICES_A_CHIP) else 1
    # Every slice of one host has this name for it.
    name = variables.get("HOSTNAME", first) if first == "localhost" else first
    return Cluster(
        source="the TPU variables",
        hosts=hosts,
        index=ours * len(names) + worker,
        job=(slices == 1 and kubernetes.job_name(variables)) or f"tpu-{name}",
        first_machine=first,
        devices=(each * math.prod(chips),) * len(hosts) if chips else (),
        advice="Set MEGASCALE_COORDINATOR_ADDRESS to worker 0 of slice 0.",
    )


def hostnames(variables: Variables) -> list[str]:
    text = variables.get("TPU_WORKER_HOSTNAMES", "").strip()
    names = [name.strip() for name in text.split(",")] if text else []
    if not all(re.fullmatch(r"[\w.-]+", name) for name in names) or len(names) > MAX_HOSTS:
        raise UsageError(f"TPU_WORKER_HOSTNAMES is {text!r}, but must be like host0,host1.")
    return names


def read_bounds(variables: Variables, name: str) -> list[int]:
    text = variables.get(name, "").replace(" ", "")
    if text and not re.fullmatch(r"([1-9][0-9]{0,3},){2}[1-9][0-9]{0,3}", text):
        raise UsageError(f"{name} is {text!r}, but must be three numbers, such as 2,2,1.")
    return [int(size) for size in text.split(",")] if text else []

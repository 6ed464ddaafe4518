"""What NVIDIA's GPUs and AMD's have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Accelerator, Host
from meshcoord_protocol.text import count


@dataclass(frozen=True)
class Gpu:
    uuid: str
    bus_id: str = ""
    numa_node: int | None = None
    domain: str = ""
    fault: str = ""
    # For each MIG instance, its UUID and its older name, MIG-GPU-UUID/GI/CI.
    instances: tuple[tuple[str, str], ...] = ()
    capability: tuple[int, int] | None = None


def offer_gpus(host: Host, gpus: Sequence[Gpu], wanted: int | None, usual: int) -> Host:
    """The host with these GPUs, of which it asks for `wanted`, or else for `usual`."""
    if wanted is not None and wanted > len(gpus):
        raise UsageError(
            f"{wanted} devices were asked for, but this host shows {count(len(gpus), 'GPU')}, and "
            "two ranks can't share one.\nAsk for fewer, or use --device cpu."
        )
    accelerators = tuple(
        Accelerator(index, gpu.uuid, gpu.bus_id, gpu.numa_node, gpu.domain, gpu.fault)
        for index, gpu in enumerate(gpus)
    )
    devices = usual if wanted is None else wanted
    return replace(
        host, devices=devices, accelerators=accelerators, devices_are_detected=wanted is None
    )

"""What the kernel's own files say of accelerators, with no vendor's library to ask."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from meshcoord_agent.devices import pci_bus
from meshcoord_agent.devices.gpus import Gpu

ROOT = Path("/")

_UNKNOWN = {
    "dev/dxg": "a GPU under WSL",
    "dev/nvhost-gpu": "a Jetson's GPU",
    "dev/neuron0": "an AWS Neuron device",
    "dev/davinci0": "an Ascend device",
    "sys/module/habanalabs": "a Gaudi device",
}


def has_nvidia_driver() -> bool:
    return (ROOT / "dev/nvidiactl").exists()


def has_nvidia_gpu() -> bool:
    """Whether the file of any GPU is ours to use. A container has only those that it was given."""
    return any(map(may_use, ROOT.glob("dev/nvidia[0-9]*")))


def nvidia_gpus() -> list[Gpu]:
    """Those that we may use, in PCI order."""
    gpus = []
    for file in sorted(ROOT.glob("proc/driver/nvidia/gpus/*/information")):
        with contextlib.suppress(OSError, KeyError):
            lines = (line.partition(":") for line in file.read_text().splitlines())
            facts = {name: value.strip() for name, _, value in lines}
            # The UUID is question marks until the driver has first started the GPU.
            uuid = "" if "?" in facts["GPU UUID"] else facts["GPU UUID"]
            if may_use(ROOT / f"dev/nvidia{facts['Device Minor']}"):
                bus_id = file.parent.name
                gpus.append(
                    Gpu(uuid or pci_bus.unique_name(bus_id), bus_id, pci_bus.numa_node(bus_id))
                )
    return gpus


def unknown_accelerator() -> str:
    """Words for an accelerator that we have no inventory of. Empty if there is none."""
    for name, what in _UNKNOWN.items():
        if (ROOT / name).exists():
            return f"/{name} shows {what}, which meshrun can't list"
    return ""


def may_use(device: Path) -> bool:
    """Whether we could open it. This asks a cgroup too, and doesn't wake the driver."""
    return os.access(device, os.R_OK | os.W_OK)

"""AMD GPUs from the kernel's topology, as ROCm's variables leave them. torch calls them cuda."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from meshcoord_agent.devices import device_files, pci_bus
from meshcoord_agent.devices.gpus import Gpu, offer_gpus
from meshcoord_agent.devices.interface import Absence
from meshcoord_protocol.job import Accelerator, Assignment, DeviceKind, Host

# The runtime applies the first. Of what that leaves, HIP applies the second, or else the third.
_ROCR, _HIP, _CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"


def find(is_asked_for: bool) -> AmdGpus | Absence:
    if not (gpus := list(_list_gpus())):
        if (device_files.ROOT / "dev/kfd").exists():
            why = "this host has AMD's driver, but no GPU whose /dev/dri/renderD* we may open"
            return Absence(why, has_hardware=True)
        return Absence("the kernel shows no AMD GPU")
    if not device_files.may_use(device_files.ROOT / "dev/kfd"):
        return Absence("this host has AMD GPUs, but we may not open /dev/kfd", has_hardware=True)
    shown = [gpus[index] for index in _chosen(_ROCR, gpus)]
    second = _HIP if _HIP in os.environ else _CUDA
    if not (indices := _chosen(second, shown)):
        name = second if shown else _ROCR
        is_meant = os.environ[name] in ("", "-1")
        return Absence(f"{name}={os.environ[name]!r} leaves no GPU", has_hardware=not is_meant)
    # Many a laptop has an AMD GPU, and nothing that could use it.
    if not is_asked_for and not _has_rocm_framework():
        why = "this host has AMD GPUs, but this Python has no ROCm build of torch or JAX"
        return Absence(why, has_hardware=True)
    return AmdGpus([(index, shown[index]) for index in indices])


def _list_gpus() -> Iterator[Gpu]:
    """Those whose render node we may open, as the runtime numbers them."""
    nodes = device_files.ROOT.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*")
    seen = set()
    for node in sorted(nodes, key=lambda node: int(node.name)):
        # A cgroup that hides a GPU makes its file unreadable.
        with contextlib.suppress(OSError, KeyError, ValueError):
            lines = map(str.split, (node / "properties").read_text().splitlines())
            facts = {name: int(value) for name, value in lines}
            render = device_files.ROOT / f"dev/dri/renderD{facts['drm_render_minor']}"
            if not facts["simd_count"] or not device_files.may_use(render):
                continue
            place = facts["location_id"]
            bus_id = f"{facts['domain']:04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.{place & 7}"
            uuid = f"GPU-{facts.get('unique_id', 0):016x}"
            if not facts.get("unique_id") or uuid in seen:  # The partitions of a GPU may share one.
                uuid = pci_bus.unique_name(f"{bus_id}-{render.name}")
            seen.add(uuid)
            yield Gpu(uuid, bus_id, pci_bus.numa_node(bus_id))


def _chosen(variable: str, gpus: Sequence[Gpu]) -> list[int]:
    """The indices that a list of numbers and UUIDs names. A bad entry ends it."""
    if (setting := os.environ.get(variable)) is None:
        return list(range(len(gpus)))
    chosen: list[int] = []
    for entry in setting.lower().replace(" ", "").split(","):
        matches = [
            index
            for index, gpu in enumerate(gpus)
            if entry == str(index) or (len(entry) > 4 and gpu.uuid.lower().startswith(entry))
        ]
        # A repeat ends the runtime's list, and HIP passes over it.
        if len(matches) != 1 or (matches[0] in chosen and variable == _ROCR):
            break
        if matches[0] not in chosen:
            chosen += matches
    return chosen


def _has_rocm_framework() -> bool:
    torch = importlib.util.find_spec("torch")
    if (
        torch
        and torch.origin
        and Path(torch.origin).with_name("lib").joinpath("libtorch_hip.so").exists()
    ):
        return True
    return any(any(Path(entry).glob("jax_plugins/*rocm*")) for entry in sys.path)


class AmdGpus:
    kind = DeviceKind.CUDA
    driver = ""
    capability: Sequence[int] | None = None
    per_worker: Collection[str] = (_HIP, _CUDA)

    def __init__(self, visible: list[tuple[int, Gpu]]) -> None:
        """Each GPU comes with its number among those that ROCR_VISIBLE_DEVICES leaves."""
        self.defaults: dict[str, str] = {}
        self._visible = visible

    def offer(self, host: Host, wanted: int | None) -> Host:
        return offer_gpus(host, [gpu for _, gpu in self._visible], wanted, len(self._visible))

    def unhealthy(self) -> tuple[Accelerator, ...]:
        present = {gpu.uuid for gpu in _list_gpus()}
        return tuple(
            Accelerator(index, gpu.uuid, fault="the kernel no longer shows it")
            for index, (_, gpu) in enumerate(self._visible)
            if gpu.uuid not in present
        )

    def busy(self) -> list[int] | None:
        shares = [pci_bus.attribute(gpu.bus_id, "gpu_busy_percent") for _, gpu in self._visible]
        return [n for n, share in enumerate(shares) if share != "0"] if all(shares) else None

    def variables(self, assignment: Assignment, local_rank: int) -> dict[str, str]:
        """Both, since libraries read either."""
        granted = ",".join(str(self._visible[index][0]) for index in assignment.accelerators)
        return dict.fromkeys(self.per_worker, granted)

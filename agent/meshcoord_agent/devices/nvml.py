"""NVIDIA GPUs as NVML sees them: all of the machine's, in PCI order."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pynvml

from meshcoord_agent.devices import pci_bus
from meshcoord_protocol.errors import Unavailable

_FABRIC_IS_UP = 3


@dataclass(frozen=True)
class Gpu:
    uuid: str
    bus_id: str = ""
    numa_node: int | None = None
    domain: str = ""
    fault: str = ""
    # For each MIG instance, its UUID and its older name, MIG-GPU-UUID/GI/CI.
    instances: tuple[tuple[str, str], ...] = ()


def list_gpus(say: Callable[[str], None]) -> tuple[list[Gpu], str]:
    """The machine's GPUs, and the driver's version. Raises Unavailable if NVML can't be used."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        no_driver = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if error.value not in no_driver:
            say(f"can't look for GPUs: NVML says: {error}")
        raise Unavailable(f"NVML says: {error}") from None
    gpus = []
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                gpus.append(_describe(pynvml.nvmlDeviceGetHandleByIndex(index)))
            except pynvml.NVMLError as error:
                # CUDA leaves such a GPU out of its numbering too. A cgroup hides them on purpose.
                if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                    say(f"GPU {index} can't be used: NVML says: {error}")
        return gpus, _if_supported(pynvml.nvmlSystemGetDriverVersion) or ""
    finally:
        pynvml.nvmlShutdown()


def _describe(handle: Any) -> Gpu:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    pci = _if_supported(pynvml.nvmlDeviceGetPciInfo, handle)
    # NVML writes 00000000:1A:00.0 where sysfs has 0000:1a:00.0.
    domain, _, rest = (pci.busId if pci else "").lower().partition(":")
    bus_id = f"{int(domain, 16):04x}:{rest}" if rest else ""
    instances = tuple(_instances(handle, uuid))
    return Gpu(uuid, bus_id, pci_bus.numa_node(bus_id), _domain(handle), _fault(handle), instances)


def _domain(handle: Any) -> str:
    """The GPU's NVLink domain, by NCCL's rule: its cluster and clique, once the fabric is up."""
    fabric = pynvml.c_nvmlGpuFabricInfoV_t()
    _if_supported(pynvml.nvmlDeviceGetGpuFabricInfoV, handle, ctypes.byref(fabric))
    cluster = bytes(fabric.clusterUuid)
    is_up = fabric.state == _FABRIC_IS_UP and any(cluster)
    return f"{cluster.hex()}.{fabric.cliqueId}" if is_up else ""


def _fault(handle: Any) -> str:
    uncorrected, since_reset = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    if errors := _if_supported(
        pynvml.nvmlDeviceGetTotalEccErrors, handle, uncorrected, since_reset
    ):
        return f"uncorrected ECC errors: {errors}"
    # A remap that is merely pending does no harm.
    *_, remap_failed = _if_supported(pynvml.nvmlDeviceGetRemappedRows, handle) or [False]
    return "a memory row could not be remapped" if remap_failed else ""


def _instances(handle: Any, uuid: str) -> Iterator[tuple[str, str]]:
    for index in range(_if_supported(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        if mig := _if_supported(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index):
            ids = pynvml.nvmlDeviceGetGpuInstanceId(mig), pynvml.nvmlDeviceGetComputeInstanceId(mig)
            yield pynvml.nvmlDeviceGetUUID(mig), f"MIG-{uuid}/{ids[0]}/{ids[1]}"


def _if_supported(query: Callable[..., Any], *arguments: object) -> Any:
    """A query's answer, or None if this GPU, driver or user doesn't allow the query."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None

"""NVIDIA GPUs as NVML sees them: all of the machine's, in PCI order."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import pynvml

from meshcoord_agent.devices import pci_bus
from meshcoord_agent.devices.gpus import Gpu
from meshcoord_protocol.errors import Unavailable

# Without persistence mode, the driver takes some seconds to start each GPU.
_MOST_SECONDS = 120.0
_FABRIC_IS_STARTING, _FABRIC_IS_UP = 2, 3
# The codes that say that a GPU, driver or user doesn't allow a query. Any other is a fault.
_NOT_ALLOWED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_VGPU_ECC_NOT_SUPPORTED,
    pynvml.NVML_ERROR_DEPRECATED,
    pynvml.NVML_ERROR_NO_DATA,
)
# NVML_FI_DEV_GET_GPU_RECOVERY_ACTION and its values, which our oldest pynvml lacks.
_RECOVERY_ACTION = 230
_ACTIONS = {1: "a reset", 2: "a reboot", 3: "its peer traffic drained", 4: "a reset"}


class NotInstalled(Unavailable):
    """There is no NVML library. There may be GPUs all the same, as in some containers."""


def list_gpus_in_time(say: Callable[[str], None]) -> tuple[list[Gpu], str | None]:
    """`list_gpus`, which a sick driver may hold for ever."""
    answer: Future[tuple[list[Gpu], str]] = Future()

    def ask() -> None:
        try:
            answer.set_result(list_gpus(say))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    if not wait([answer], _MOST_SECONDS).done:
        raise Unavailable(f"NVML has not answered in {_MOST_SECONDS:g} s")
    return answer.result()


def list_gpus(say: Callable[[str], None]) -> tuple[list[Gpu], str]:
    """The machine's GPUs, and the driver's version. Raises Unavailable if NVML can't be used."""
    try:
        pynvml.nvmlInit()
        try:
            return list(_usable_gpus(say)), _if_allowed(pynvml.nvmlSystemGetDriverVersion) or ""
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        is_missing = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        raise (NotInstalled if is_missing else Unavailable)(f"NVML says: {error}") from None


def are_busy(uuids: list[str]) -> list[bool] | None:
    """Whether a kernel has run on each in the last second or so. NVML won't say under MIG."""
    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByUUID, uuids)
            return [pynvml.nvmlDeviceGetUtilizationRates(each).gpu > 0 for each in handles]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None


def _usable_gpus(say: Callable[[str], None]) -> Iterator[Gpu]:
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            yield _describe_or_fault(pynvml.nvmlDeviceGetHandleByIndex(index), index)
        except pynvml.NVMLError as error:
            # CUDA leaves such a GPU out of its numbering too. A cgroup hides them on purpose.
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                say(f"GPU {index} can't be used: NVML says: {error}")


def _describe_or_fault(handle: Any, index: int) -> Gpu:
    """A GPU that won't even give its name keeps its number, so that the later ones keep theirs."""
    try:
        return _describe(handle)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NO_PERMISSION):
            raise
        return Gpu(pci_bus.unique_name(f"gpu{index}"), fault=f"NVML says: {error}")


def _describe(handle: Any) -> Gpu:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    pci = _if_allowed(pynvml.nvmlDeviceGetPciInfo, handle)
    # NVML writes 00000000:1A:00.0 where sysfs has 0000:1a:00.0.
    domain, _, rest = (pci.busId if pci else "").lower().partition(":")
    bus_id = f"{int(domain, 16):04x}:{rest}" if rest else ""
    place = (uuid, bus_id, pci_bus.numa_node(bus_id))
    try:
        fabric = pynvml.c_nvmlGpuFabricInfoV_t()
        _if_allowed(pynvml.nvmlDeviceGetGpuFabricInfoV, handle, ctypes.byref(fabric))
        fault = _recovery_action(handle) or _memory_fault(handle) or _fabric_fault(fabric)
        capability = _if_allowed(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
        return Gpu(*place, _domain(fabric), fault, tuple(_instances(handle, uuid)), capability)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return Gpu(*place, fault=f"NVML says: {error}")


def _domain(fabric: Any) -> str:
    """The GPU's NVLink domain, by NCCL's rule: its cluster and clique, once the fabric is up."""
    cluster = bytes(fabric.clusterUuid)
    is_up = fabric.state == _FABRIC_IS_UP and any(cluster)
    return f"{cluster.hex()}.{fabric.cliqueId}" if is_up else ""


def _recovery_action(handle: Any) -> str:
    """The driver's own verdict. After some faults it is the only sign, and every counter is 0."""
    for field in _if_allowed(pynvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION]) or ():
        if field.nvmlReturn not in (pynvml.NVML_SUCCESS, *_NOT_ALLOWED):
            raise pynvml.NVMLError(field.nvmlReturn)
        if field.nvmlReturn == pynvml.NVML_SUCCESS and (action := field.value.uiVal):
            return (
                f"the driver says that it needs {_ACTIONS.get(action, f'recovery action {action}')}"
            )
    return ""


def _memory_fault(handle: Any) -> str:
    uncorrected, since_reset = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    if errors := _if_allowed(pynvml.nvmlDeviceGetTotalEccErrors, handle, uncorrected, since_reset):
        return f"uncorrected ECC errors: {errors}"
    # A remap that is merely pending does no harm.
    *_, remap_failed = _if_allowed(pynvml.nvmlDeviceGetRemappedRows, handle) or [False]
    return "a memory row could not be remapped" if remap_failed else ""


def _fabric_fault(fabric: Any) -> str:
    if fabric.state == _FABRIC_IS_STARTING:
        return "it has not joined the NVLink fabric"
    if fabric.state == _FABRIC_IS_UP and fabric.status not in (pynvml.NVML_SUCCESS, *_NOT_ALLOWED):
        return f"it failed to join the NVLink fabric: {pynvml.NVMLError(fabric.status)}"
    return ""


def _instances(handle: Any, uuid: str) -> Iterator[tuple[str, str]]:
    for index in range(_if_allowed(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        if mig := _if_allowed(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index):
            ids = pynvml.nvmlDeviceGetGpuInstanceId(mig), pynvml.nvmlDeviceGetComputeInstanceId(mig)
            yield pynvml.nvmlDeviceGetUUID(mig), f"MIG-{uuid}/{ids[0]}/{ids[1]}"


def _if_allowed(query: Callable[..., Any], *arguments: object) -> Any:
    """A query's answer, or None if this GPU, driver or user doesn't allow the query."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in _NOT_ALLOWED:
            raise
        return None

"""The NVIDIA GPUs that CUDA_VISIBLE_DEVICES leaves us, and how workers are shown theirs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import zip_longest

from meshcoord_agent.devices import device_files
from meshcoord_agent.devices.gpus import Gpu, offer_gpus
from meshcoord_agent.devices.interface import Absence
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.job import Accelerator, Assignment, DeviceKind, Host
from meshcoord_protocol.text import count

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def find(say: Callable[[str], None]) -> NvidiaGpus | Absence:
    setting = os.environ.get(_VISIBLE)
    hidden = f"{_VISIBLE}={setting!r} leaves no GPU"
    if setting in ("", "-1"):
        return Absence(hidden)
    from meshcoord_agent.devices import nvml

    try:
        gpus, driver = nvml.list_gpus_in_time(say)
    except Unavailable as error:
        is_installed = not isinstance(error, nvml.NotInstalled)
        if is_installed or not (gpus := device_files.nvidia_gpus()):
            return _absence(str(error))
        say(f"the GPUs' health can't be checked: {error}")
        driver = None
    if not gpus:
        return _absence("NVML finds no GPU that we can use")
    visible = visible_gpus(setting, gpus)
    if setting and len(visible) < len(setting.strip(",").split(",")):
        say(f"{_VISIBLE}={setting!r} has a bad entry, which leaves {count(len(visible), 'GPU')}")
    return NvidiaGpus(visible, driver) if visible else Absence(hidden, has_hardware=True)


def _absence(why: str) -> Absence:
    if device_files.has_nvidia_gpu():
        return Absence(f"this host has NVIDIA GPUs, but {why}", has_hardware=True, is_broken=True)
    return Absence(why, has_hardware=device_files.has_nvidia_driver())


def visible_gpus(setting: str | None, gpus: Sequence[Gpu]) -> list[tuple[str, Gpu]]:
    """What CUDA would see, in its order, each with an entry that names it.

    The first entry fixes the form. A bad entry ends the list, and a repeated GPU empties it.
    """
    if setting is None:
        return [(str(index), gpu) for index, gpu in enumerate(gpus)]
    look_up = {"GPU-": _by_uuid, "MIG-": _by_instance}.get(setting[:4], _by_index)
    visible: list[tuple[str, Gpu]] = []
    for entry in setting.split(","):
        if not (found := look_up(entry, gpus)):
            break
        if any(found[1].uuid == gpu.uuid for _, gpu in visible):
            return []
        visible.append(found)
    return visible


def _by_index(entry: str, gpus: Sequence[Gpu]) -> tuple[str, Gpu] | None:
    digits = re.match(r"\s*\+?0*([0-9]{1,9})", entry)
    return (str(index), gpus[index]) if digits and (index := int(digits[1])) < len(gpus) else None


def _by_uuid(entry: str, gpus: Sequence[Gpu]) -> tuple[str, Gpu] | None:
    matches = [gpu for gpu in gpus if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
    return (matches[0].uuid, matches[0]) if len(matches) == 1 else None


def _by_instance(entry: str, gpus: Sequence[Gpu]) -> tuple[str, Gpu] | None:
    matches = [
        replace(gpu, uuid=uuid, domain="")  # An instance can't use NVLink.
        for gpu in gpus
        for uuid, older_name in gpu.instances
        if entry == older_name or (entry.startswith("MIG-") and uuid.startswith(entry))
    ]
    return (entry, matches[0]) if len(matches) == 1 else None


def _with_instances(visible: list[tuple[str, Gpu]]) -> list[tuple[str, Gpu]]:
    """A GPU in MIG mode can only be used through its instances. Each GPU's first comes first."""
    each_gpus = (
        [replace(gpu, uuid=uuid, domain="") for uuid, _ in gpu.instances] or [gpu]
        for _, gpu in visible
    )
    return [(gpu.uuid, gpu) for turn in zip_longest(*each_gpus) for gpu in turn if gpu]


class NvidiaGpus:
    kind = DeviceKind.CUDA
    per_worker: Collection[str] = (_VISIBLE,)

    def __init__(self, visible: list[tuple[str, Gpu]], driver: str | None) -> None:
        """`driver` is its version, or None if there is no NVML to ask."""
        self.driver = driver or ""
        self._has_nvml = driver is not None
        self._visible = visible
        kinds = {gpu.capability for _, gpu in visible}
        self.capability: Sequence[int] | None = kinds.pop() if len(kinds) == 1 else None
        self._is_as_cuda_sees_it = True
        self._usual_count = len(visible)
        if _VISIBLE not in os.environ and any(gpu.instances for _, gpu in visible):
            self._visible, self._is_as_cuda_sees_it = _with_instances(visible), False
        # So that CUDA numbers the GPUs as NVML and nvidia-smi do.
        self.defaults = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def offer(self, host: Host, wanted: int | None) -> Host:
        return offer_gpus(host, [gpu for _, gpu in self._visible], wanted, self._usual_count)

    def unhealthy(self) -> tuple[Accelerator, ...] | None:
        from meshcoord_agent.devices.nvml import list_gpus

        if not self._has_nvml:
            return None
        faults: dict[str, str] = {}
        otherwise = "NVML can no longer reach it"
        try:
            for gpu in list_gpus(lambda _: None)[0]:
                faults |= dict.fromkeys([gpu.uuid, *dict(gpu.instances)], gpu.fault)
        except Unavailable as error:
            otherwise = str(error)  # As after an upgrade of the driver. New workers would fail too.
        return tuple(
            Accelerator(index, gpu.uuid, fault=fault)
            for index, (_, gpu) in enumerate(self._visible)
            if (fault := faults.get(gpu.uuid, otherwise))
        )

    def busy(self) -> list[int] | None:
        from meshcoord_agent.devices.nvml import are_busy

        answers = are_busy([gpu.uuid for _, gpu in self._visible]) if self._has_nvml else None
        return None if answers is None else [n for n, is_busy in enumerate(answers) if is_busy]

    def variables(self, assignment: Assignment, local_rank: int) -> dict[str, str]:
        """One list for all of the host's workers, as NCCL prefers, in which cuda:N is device N."""
        granted = [self._visible[index] for index in assignment.accelerators]
        if os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID") != "PCI_BUS_ID":
            return {_VISIBLE: ",".join(gpu.uuid for _, gpu in granted)}
        if granted == self._visible and self._is_as_cuda_sees_it:
            return {}
        # Not UUIDs unless the user wrote them: many libraries expect numbers here.
        return {_VISIBLE: ",".join(entry for entry, _ in granted)}

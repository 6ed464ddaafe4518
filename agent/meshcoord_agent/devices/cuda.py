"""The GPUs that CUDA_VISIBLE_DEVICES leaves us, and how workers are shown the ones they get."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from meshcoord_protocol.errors import Unavailable, UsageError
from meshcoord_protocol.job import Accelerator, Assignment, DeviceKind, Host
from meshcoord_protocol.text import count

if TYPE_CHECKING:
    from meshcoord_agent.devices.nvml import Gpu

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def find(say: Callable[[str], None]) -> Gpus | str:
    """The GPUs, or why there are none."""
    setting = os.environ.get(_VISIBLE)
    hidden = f"{_VISIBLE}={setting!r} leaves no GPU"
    if setting == "":
        return hidden
    from meshcoord_agent.devices.nvml import list_gpus

    try:
        gpus, driver = list_gpus(say)
    except Unavailable as error:
        return str(error)
    visible = visible_gpus(setting, gpus)
    if gpus and setting and setting != "-1" and len(visible) < len(setting.strip(",").split(",")):
        say(f"{_VISIBLE}={setting!r} has a bad entry, which leaves {count(len(visible), 'GPU')}")
    if not visible:
        return hidden if gpus else "NVML finds no GPU"
    return Gpus(visible, driver)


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


class Gpus:
    kind = DeviceKind.CUDA
    per_worker: Collection[str] = (_VISIBLE,)

    def __init__(self, visible: list[tuple[str, Gpu]], driver: str) -> None:
        self.driver = driver
        self._visible = visible
        # So that CUDA numbers the GPUs as NVML and nvidia-smi do.
        self.defaults = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def offer(self, host: Host, wanted: int | None) -> Host:
        shown = len(self._visible)
        if wanted is not None and wanted > shown:
            raise UsageError(
                f"{wanted} devices were asked for, but this host shows {count(shown, 'GPU')}, and "
                "two ranks can't share one.\nAsk for fewer, or use --device cpu."
            )
        accelerators = tuple(
            Accelerator(index, gpu.uuid, gpu.bus_id, gpu.numa_node, gpu.domain, gpu.fault)
            for index, (_, gpu) in enumerate(self._visible)
        )
        devices = shown if wanted is None else wanted
        return replace(
            host, devices=devices, accelerators=accelerators, devices_are_detected=wanted is None
        )

    def unhealthy(self) -> tuple[Accelerator, ...] | None:
        from meshcoord_agent.devices.nvml import list_gpus

        try:
            faults = {gpu.bus_id: gpu.fault for gpu in list_gpus(lambda _: None)[0]}
        except Unavailable:
            return None
        return tuple(
            Accelerator(index, gpu.uuid, fault=fault)
            for index, (_, gpu) in enumerate(self._visible)
            if (fault := faults.get(gpu.bus_id, "NVML can no longer reach it"))
        )

    def variables(self, assignment: Assignment, local_rank: int) -> dict[str, str]:
        """One list for all of the host's workers, as NCCL prefers, in which cuda:N is device N."""
        granted = [self._visible[index] for index in assignment.accelerators]
        if os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID") != "PCI_BUS_ID":
            return {_VISIBLE: ",".join(gpu.uuid for _, gpu in granted)}
        if granted == self._visible:
            return {}
        # Not UUIDs unless the user wrote them: many libraries expect numbers here.
        return {_VISIBLE: ",".join(entry for entry, _ in granted)}

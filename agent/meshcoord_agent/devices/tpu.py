"""TPU chips from sysfs, and their slice from the platform's variables. No server is asked."""

from __future__ import annotations

import hashlib
import math
import os
import re
import socket
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from meshcoord_agent.devices import pci_bus
from meshcoord_agent.devices.interface import Absence
from meshcoord_common.schedulers.tpu import hostnames, read_bounds
from meshcoord_common.schedulers.variables import number, required
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Accelerator, Assignment, DeviceKind, Host, Mode, TpuPlace
from meshcoord_protocol.rules.compatibility import POD_ADVICE
from meshcoord_protocol.text import count

_GOOGLE = "0x1ae0"
_V2_OR_V3, _V5E, _V7X = "0x0027", "0x0063", "0x0076"
# By PCI device id. The others are an unnamed generation, v4, v5p and v6e.
_DEVICES_PER_CHIP = {_V2_OR_V3: 2, _V7X: 2, _V5E: 1} | dict.fromkeys(
    ["0x0056", "0x005e", "0x0062", "0x006f"], 1
)
_FIRST_PORT = 8476
_VM_NAME = r"t1v-n-\w+-w-(\d+)"
_MEGASCALE = "MEGASCALE_COORDINATOR_ADDRESS"


def find(nnodes: int) -> Tpus | Absence:
    # A chip may show as several PCI functions.
    chips: dict[str, str] = {}
    for address in pci_bus.addresses():
        is_googles = pci_bus.attribute(address, "vendor") == _GOOGLE
        if is_googles and pci_bus.attribute(address, "device") in _DEVICES_PER_CHIP:
            chips.setdefault(address.rpartition(".")[0], address)
    if not chips:
        return Absence("sysfs shows no TPU")
    if os.environ.get("TPU_VISIBLE_CHIPS"):
        raise UsageError("TPU_VISIBLE_CHIPS is set, but a host brings all its chips. Unset it.")
    return Tpus(sorted(chips.values(), key=pci_bus.iommu_group), nnodes)


def check_is_whole_slice(say: Callable[[str], None]) -> None:
    """For a host that was told of no others. Only the metadata server would know better."""
    if hostnames(os.environ) or not (found := re.fullmatch(_VM_NAME, socket.gethostname())):
        return
    if int(found[1]):
        raise UsageError(
            f"this is worker {found[1]} of a TPU pod, and would run as a job of one host.\n"
            f"{POD_ADVICE}"
        )
    say(f"taking this TPU VM for a whole slice. If it is one of a pod: {POD_ADVICE}")


class Tpus:
    kind = DeviceKind.TPU
    driver = ""
    capability: Sequence[int] | None = None
    per_worker: Collection[str] = (
        "TPU_CHIPS_PER_PROCESS_BOUNDS",
        "TPU_PROCESS_BOUNDS",
        "TPU_PROCESS_ADDRESSES",
        "TPU_PROCESS_PORT",
        "TPU_VISIBLE_CHIPS",
        "CLOUD_TPU_TASK_ID",
        _MEGASCALE,
    )

    def __init__(self, chips: list[str], nnodes: int) -> None:
        self.defaults = {"ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
        self._chips = chips
        self._model = pci_bus.attribute(chips[0], "device")
        self._nnodes = nnodes
        self._hostnames = hostnames(os.environ)
        self._place = self._read_place() if self._hostnames else None
        self._process_bounds = self._read_process_bounds()

    def offer(self, host: Host, wanted: int | None) -> Host:
        cores = [
            (chip, core) for chip in self._chips for core in range(_DEVICES_PER_CHIP[self._model])
        ]
        if wanted not in (None, len(cores)):
            raise UsageError(
                f"{count(wanted, 'device')} asked for, but a TPU slice only works whole, "
                f"and this host has {len(cores)}.\nLeave out --devices-per-host."
            )
        accelerators = tuple(
            Accelerator(
                index, f"TPU-{pci_bus.unique_name(chip)}-{core}", chip, pci_bus.numa_node(chip)
            )
            for index, (chip, core) in enumerate(cores)
        )
        return replace(
            host,
            devices=len(cores),
            accelerators=accelerators,
            devices_are_detected=True,
            tpu=self._place,
            not_per_device=self._not_per_device(),
        )

    def unhealthy(self) -> tuple[Accelerator, ...]:
        return ()  # Only the TPU runtime can tell, and the workers hold that.

    def busy(self) -> None:
        return None

    def variables(self, assignment: Assignment, local_rank: int) -> dict[str, str]:
        per_chip = {} if assignment.mode is Mode.SPMD else self._per_chip(assignment, local_rank)
        return per_chip | self._between_slices(assignment)

    def _between_slices(self, assignment: Assignment) -> dict[str, str]:
        """Slices meet at the first host of slice 0, which a spare slice may have replaced."""
        if not self._place or self._place.hosts == self._nnodes:
            return {}
        _, has_port, port = os.environ.get(_MEGASCALE, "").rpartition(":")
        first = assignment.rendezvous.address
        return {
            _MEGASCALE: str(Address(first, int(port))) if has_port and port.isdecimal() else first
        }

    def _per_chip(self, assignment: Assignment, local_rank: int) -> dict[str, str]:
        """libtpu takes these six together or not at all."""
        ports = range(_FIRST_PORT, _FIRST_PORT + assignment.devices)
        hosts = self._hostnames if len(self._hostnames) > 1 else ["localhost"]
        worker_id = self._place.worker_id if self._place else 0
        bounds = [*self._process_bounds, *([2] if self._model == _V7X else [])]
        return {
            "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
            "TPU_PROCESS_BOUNDS": ",".join(map(str, bounds)),
            "TPU_PROCESS_ADDRESSES": ",".join(f"{host}:{port}" for host in hosts for port in ports),
            "TPU_PROCESS_PORT": str(ports[local_rank]),
            "TPU_VISIBLE_CHIPS": str(local_rank),
            "CLOUD_TPU_TASK_ID": str(worker_id * assignment.devices + local_rank),
        }

    def _read_place(self) -> TpuPlace:
        hosts, slices = len(self._hostnames), number(os.environ, "MEGASCALE_NUM_SLICES", 1) or 1
        if self._nnodes != hosts * slices:
            raise UsageError(
                f"--nnodes is {self._nnodes}, but the TPU variables give {count(slices, 'slice')} "
                f"of {count(hosts, 'host')}, and a slice only works whole.\n"
                f"Use --nnodes {hosts * slices}."
            )
        return TpuPlace(
            slice=hashlib.sha256(",".join(self._hostnames).encode()).hexdigest()[:16],
            slice_index=required(os.environ, "MEGASCALE_SLICE_ID", 0, slices - 1)
            if slices > 1
            else 0,
            worker_id=required(os.environ, "TPU_WORKER_ID", 0, hosts - 1) if hosts > 1 else 0,
            hosts=hosts,
        )

    def _read_process_bounds(self) -> list[int]:
        """The slice's grid of chips; empty if we aren't told."""
        eight = [4, 2, 1] if self._model == _V5E else [2, 4, 1]
        usual = {1: [1, 1, 1], 4: [2, 2, 1], 8: eight}.get(len(self._chips), [])
        chips = read_bounds(os.environ, "TPU_CHIPS_PER_HOST_BOUNDS") or usual
        hosts_in_slice = len(self._hostnames) or self._nnodes
        hosts = [1, 1, 1] if hosts_in_slice == 1 else read_bounds(os.environ, "TPU_HOST_BOUNDS")
        if not chips or not hosts or (hosts_in_slice > 1 and not self._place):
            return []
        bounds = [a * b for a, b in zip(hosts, chips, strict=True)]
        if math.prod(bounds) != hosts_in_slice * len(self._chips):
            raise UsageError(
                f"TPU_HOST_BOUNDS x TPU_CHIPS_PER_HOST_BOUNDS is {math.prod(bounds)} chips, but "
                f"the slice has {count(hosts_in_slice, 'host')} with {len(self._chips)} each."
            )
        return bounds

    def _not_per_device(self) -> str:
        if self._model == _V2_OR_V3:
            return "on TPU v2 and v3, one process owns both devices of a chip."
        if not self._process_bounds:
            return (
                "it needs the slice's shape. Set TPU_WORKER_HOSTNAMES, TPU_WORKER_ID, "
                "TPU_HOST_BOUNDS and TPU_CHIPS_PER_HOST_BOUNDS."
            )
        return ""

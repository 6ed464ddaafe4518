"""The devices of this host. Finding them touches none: no CUDA context, no TPU runtime."""

from __future__ import annotations

from collections.abc import Callable

from meshcoord_agent.devices import cuda, tpu
from meshcoord_agent.devices.interface import Cpus, Inventory
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import DeviceKind


def take_inventory(kind: DeviceKind | None, nnodes: int, say: Callable[[str], None]) -> Inventory:
    """The host's devices of this kind.

    With no kind: TPUs if there are any, else GPUs or the CPU.
    """
    searches: dict[DeviceKind, Callable[[], Inventory | str]] = {
        DeviceKind.TPU: lambda: tpu.find(nnodes),
        DeviceKind.CUDA: lambda: cuda.find(say),
    }
    for searched, search in searches.items():
        if kind in (None, searched):
            if not isinstance(found := search(), str):
                return found
            if kind:
                raise UsageError(f"{kind} devices were asked for, but {found}.")
    return Cpus()

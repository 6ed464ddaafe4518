"""The devices of this host. Finding them touches none: no CUDA context, no TPU runtime."""

from __future__ import annotations

from collections.abc import Callable

from meshcoord_agent.devices import cuda, device_files, rocm, tpu
from meshcoord_agent.devices.interface import Absence, Cpus, Inventory
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import DeviceKind


def take_inventory(
    kind: DeviceKind | None, nnodes: int, say: Callable[[str], None], is_counted: bool = False
) -> Inventory:
    """The host's devices of this kind.

    With no kind: TPUs if there are any, else GPUs or the CPU. It never passes over an accelerator
    in silence. `is_counted` says that the user has asked for a number of workers, whose script
    may find its devices by itself.
    """
    searches: list[tuple[DeviceKind, Callable[[], Inventory | Absence]]] = [
        (DeviceKind.TPU, lambda: tpu.find(nnodes)),
        (DeviceKind.CUDA, lambda: cuda.find(say)),
        (DeviceKind.CUDA, lambda: rocm.find(is_asked_for=kind is not None)),
    ]
    absences = []
    for searched, search in searches:
        if kind in (None, searched):
            if not isinstance(found := search(), Absence):
                return found
            absences.append(found)
    if kind is DeviceKind.CPU:
        return Cpus()

    absence = max(absences, key=lambda each: (each.is_broken, each.has_hardware))
    if kind:
        raise UsageError(f"{kind} devices were asked for, but {absence.why}.")
    if absence.is_broken and not is_counted:
        raise UsageError(f"{absence.why}.\nMend that, or give --device cpu to run without them.")
    if why := absence.why if absence.has_hardware else device_files.unknown_accelerator():
        say(f"warning: taking the CPU as this host's device: {why}. --device cpu silences this.")
    return Cpus()

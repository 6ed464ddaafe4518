"""Which host fills which slot: a function of the spec, the set of hosts and the previous plan."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Host, JobSpec
from meshcoord_protocol.mesh import INFERRED, Axis, Mesh
from meshcoord_protocol.storage import Plan, Slot
from meshcoord_protocol.wording import count


def place(spec: JobSpec, hosts: Iterable[Host], previous: Plan | None = None) -> Plan | None:
    """The plan, or None while hosts are missing. Raises UsageError if the mesh doesn't fit."""
    ordered = sorted(hosts, key=lambda host: (natural(host.topology), natural(host.id)))
    slots = [Slot(host.id, host.devices) for host in ordered]
    if previous:
        return _refill(previous, slots)
    if len(slots) < spec.nnodes:
        return None
    chosen = tuple(slots[: spec.nnodes])
    devices = [slot.devices for slot in chosen]
    if not spec.mesh.fits(sum(devices)):
        raise UsageError(explain_misfit(spec.mesh, devices))
    return Plan(spec.mesh.resolve(sum(devices)), spec.mode, chosen)


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts node7 before node66."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def could_fit(spec: JobSpec, devices: int) -> bool:
    """Whether a host with this many devices can be part of the job, whatever the others bring."""
    if spec.nnodes == 1:
        return spec.mesh.fits(devices)
    return INFERRED in spec.mesh.shape or devices + spec.nnodes - 1 <= spec.mesh.size


def explain_misfit(mesh: Mesh, devices: Sequence[int]) -> str:
    """Show the arithmetic, and the ways out, for hosts that bring these numbers of devices."""
    total, hosts, each = sum(devices), len(devices), devices[0]
    even = len(set(devices)) == 1
    if even:
        have = f"{count(hosts, 'host')} x {count(each, 'device')}"
    else:
        have = f"{hosts} hosts with {min(devices)} to {max(devices)} devices"

    ways = []
    if even and mesh.size % hosts == 0:
        ways.append(f"use --devices-per-host {mesh.size // hosts}")
    elif even and mesh.size % each == 0:
        ways.append(f"use --nnodes {mesh.size // each}")
    if adapted := _adapted(mesh, total):
        ways.append(f"let one axis adapt: --mesh {adapted}")
    advice = ", or ".join(ways) or "change --mesh, --nnodes or --devices-per-host."
    return f"{mesh.need()}, but {have} give {total}.\n{advice[0].upper()}{advice[1:]}"


def _adapted(mesh: Mesh, devices: int) -> Mesh | None:
    if INFERRED in mesh.shape:
        return None
    candidates = (
        Mesh(tuple(Axis(a.name, INFERRED) if a == free else a for a in mesh.axes))
        for free in mesh.axes
    )
    return next((candidate for candidate in candidates if candidate.fits(devices)), None)


def _refill(previous: Plan, offered: Sequence[Slot]) -> Plan | None:
    """Survivors keep their slots, and a vacant slot goes to a host of its size: no rank moves."""
    survivors = set(offered) & set(previous.slots)
    spares: dict[int, deque[Slot]] = defaultdict(deque)
    for slot in offered:
        if slot not in survivors:
            spares[slot.devices].append(slot)
    try:
        slots = tuple(s if s in survivors else spares[s.devices].popleft() for s in previous.slots)
    except IndexError:
        return None
    return replace(previous, slots=slots)

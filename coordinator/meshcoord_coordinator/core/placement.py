"""Which host fills which slot: a function of the spec, the set of hosts and the previous plan."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Host, JobSpec
from meshcoord_protocol.mesh import INFERRED, Axis, Mesh
from meshcoord_protocol.storage import Plan, Slot
from meshcoord_protocol.wording import count


def place(spec: JobSpec, hosts: Iterable[Host], previous: Plan | None = None) -> Plan | None:
    """The plan, or None while hosts are missing. Raises UsageError if the mesh doesn't fit."""
    ordered = sorted(hosts, key=lambda host: (natural(host.topology), natural(host.id)))
    if any(host.tpu for host in ordered):
        slots = _whole_slices(ordered, spec.nnodes, previous)
    elif previous:
        slots = _refill(previous, [Slot(host.id, host.devices) for host in ordered])
    else:
        slots = [Slot(host.id, host.devices) for host in ordered[: spec.nnodes]]
    if len(slots) < spec.nnodes:
        return None
    devices = [slot.devices for slot in slots]
    if not spec.mesh.fits(sum(devices)):
        raise UsageError(explain_misfit(spec.mesh, devices))
    return Plan(spec.mesh.resolve(sum(devices)), spec.mode, tuple(slots))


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


def _refill(previous: Plan, offered: Sequence[Slot]) -> list[Slot]:
    """Survivors keep their slots, and a vacant slot goes to a host of its size: no rank moves."""
    survivors = set(offered) & set(previous.slots)
    spares: dict[int, deque[Slot]] = defaultdict(deque)
    for slot in offered:
        if slot not in survivors:
            spares[slot.devices].append(slot)
    try:
        return [s if s in survivors else spares[s.devices].popleft() for s in previous.slots]
    except IndexError:
        return []


def _whole_slices(hosts: Sequence[Host], needed: int, previous: Plan | None) -> list[Slot]:
    """A TPU slice works whole or not at all, and its hosts go in the platform's order."""
    slices: dict[tuple[int, str, int], dict[int, Host]] = defaultdict(dict)
    planned = previous.host_ranks if previous else {}
    for host in sorted(hosts, key=lambda host: host.id not in planned):
        if tpu := host.tpu:
            slices[tpu.slice_index, tpu.slice, tpu.hosts].setdefault(tpu.worker_id, host)
    chosen: dict[int, list[Host]] = {}
    for (index, _, size), members in slices.items():
        if sorted(members) == list(range(size)):
            chosen.setdefault(index, [members[worker_id] for worker_id in range(size)])
    slots = [Slot(host.id, host.devices) for index in sorted(chosen) for host in chosen[index]]
    return slots if len(slots) == needed else []

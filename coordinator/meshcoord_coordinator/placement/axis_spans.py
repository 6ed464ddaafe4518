"""How far each axis of a plan reaches, and where another shape would do better."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from meshcoord_coordinator.placement.topology import Path, Tree
from meshcoord_protocol.job import Host
from meshcoord_protocol.storage import Plan


@dataclass(frozen=True)
class AxisSpan:
    axis: str
    # Every group along the axis lies within one of these: host, rack, ... or cluster.
    within: str
    # The widest level whose members it has to cross; None within a host.
    crosses: str | None
    warning: str | None


def axis_spans(plan: Plan, hosts: Mapping[str, Host]) -> list[AxisSpan]:
    tree = Tree([hosts.get(slot.host) or Host(slot.host, "", slot.devices) for slot in plan.slots])
    # By depth: for each device, the node of the tree that holds it.
    nodes: list[list[Path]] = [[] for _ in tree.levels]
    for slot in plan.slots:
        for depth, of_device in enumerate(nodes):
            of_device += [tree.paths[slot.host][:depth]] * slot.devices

    found, stride = [], 1
    for axis in reversed(plan.mesh.axes):
        block = stride * axis.size
        depth = next(d for d in reversed(range(len(nodes))) if _stays(nodes[d], stride, block))
        crosses = tree.levels[depth + 1] if depth + 1 < len(nodes) else None
        warning = None
        if crosses and block < plan.mesh.size:
            sizes = Counter(nodes[depth + 1]).values()
            room, misaligned = math.gcd(*sizes), block <= max(sizes)
            on_fabric = tree.levels[depth] in ("NVLink domain", "slice")
            would_help = room % stride == 0 and room > stride and room % block != 0
            if would_help and (misaligned or not (stride > 1 or on_fabric)):
                warning = (
                    f"axis {axis.name}={axis.size} crosses {crosses}s. A size that divides "
                    f"{room // stride} would keep it within one {crosses}."
                )
        found.append(AxisSpan(axis.name, tree.levels[depth], crosses, warning))
        stride = block
    return found[::-1]


def _stays(nodes: list[Path], stride: int, block: int) -> bool:
    """Whether each device is in the same node as its neighbour along the axis."""
    return stride == block or all(
        nodes[start : start + block - stride] == nodes[start + stride : start + block]
        for start in range(0, len(nodes), block)
    )

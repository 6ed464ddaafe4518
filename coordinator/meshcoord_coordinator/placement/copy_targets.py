"""Which hosts keep copies of a host's snapshots."""

from __future__ import annotations

from collections.abc import Sequence

from meshcoord_coordinator.placement.topology import domain_of
from meshcoord_protocol.job import Host


def copy_targets(
    planned: Sequence[Host], spares: Sequence[Host], copies: int
) -> dict[str, list[str]]:
    """For each planned host, the others that it copies to. Each holds as many copies as it sends.

    Hosts are put in a ring in which those that may fail together are neighbours, and copies are
    spread evenly around it. So one goes to another zone, rack or machine, unless that of its source
    has more than half of the hosts. Spares stand in where the plan has too few.

    `planned` is by slot. So a spare in a lost host's rack takes its place in the ring too, and no
    other host must find memory for a new peer's copies beside the old one's.
    """
    machines = {host.address: slot for slot, host in reversed(list(enumerate(planned)))}
    in_order = sorted(planned, key=lambda h: (h.topology, domain_of(h), machines[h.address]))
    ring = [host.id for host in in_order]
    within = min(copies, len(ring) - 1)
    shifts = [len(ring) * number // (within + 1) for number in range(1, within + 1)]
    outside = [spare.id for spare in spares[: copies - within]]
    return {
        host: [ring[(index + shift) % len(ring)] for shift in shifts] + outside
        for index, host in enumerate(ring)
    }

"""The IPs by which hosts know each other, and at which they dial the rendezvous."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import replace
from ipaddress import ip_address

from meshcoord_protocol.address import is_loopback
from meshcoord_protocol.job import Host, Rendezvous

# Past this many, the first host's agent would be kept busy with relaying their calls to the store.
MOST_RELAYED_RANKS = 512


def outside_addresses(hosts: Collection[Host]) -> dict[str, str]:
    """An IP for each host that reached us over loopback, unless all are on one machine.

    Such a host is on our machine, or has come through a tunnel.
    """
    local = [host for host in hosts if is_loopback(host.address)]
    remote = next((host for host in hosts if not is_loopback(host.address)), None)
    machines = dict.fromkeys(host.other_addresses for host in local)
    chosen = {}
    for ips in machines:
        if remote and (not ips or remote.coordinator_address in ips):
            chosen[ips] = remote.coordinator_address
            continue
        # What the others have dialled isn't this machine's: it may be a Service's, or a NAT's.
        others = next((others for others in machines if others and others != ips), ())
        peers = (remote.address,) if remote else others
        # Every machine may have the same IP on a bridge, such as Docker's.
        pairs = [(ours, theirs) for ours in ips for theirs in peers if ours not in peers]
        if pairs:
            chosen[ips] = min(pairs, key=lambda pair: _distance(*pair))[0]
    return {
        host.id: chosen[host.other_addresses] for host in local if host.other_addresses in chosen
    }


def came_by_several_routes(hosts: Collection[Host]) -> bool:
    return len({host.coordinator_address for host in hosts if not is_loopback(host.address)}) > 1


def route_to(there: Rendezvous, host: Host, address: str, ranks: int) -> Rendezvous | None:
    """The way by which a host has reached us, if that leads to the TCPStore too.

    It may be the only way that the host has. `address` is the host's own.
    """
    if not (there.shared_port and host.coordinator_port) or ranks > MOST_RELAYED_RANKS:
        return None
    if address == there.address:
        return replace(there, port=there.shared_port)
    return replace(there, address=host.coordinator_address, port=host.coordinator_port)


def _distance(one: str, other: str) -> int:
    """The longer the prefix that two IPs share, the less."""
    with contextlib.suppress(ValueError):
        if (":" in one) == (":" in other):
            return int(ip_address(one)) ^ int(ip_address(other))
    return 2**128

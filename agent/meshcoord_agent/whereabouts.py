"""Which job this agent is in, and with whom: from its flags, and then from the scheduler."""

from __future__ import annotations

import getpass
import os
import socket
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from meshcoord_coordinator.cluster import detect
from meshcoord_coordinator.cluster.description import Cluster, number
from meshcoord_protocol.address import Address, is_loopback, parse_addresses
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import MAX_NAME_LENGTH
from meshcoord_protocol.wording import count

# Below the kernel's range for outgoing connections.
_PORTS = range(20_000, 29_000)


@dataclass(frozen=True)
class Whereabouts:
    job: str
    min_nodes: int
    nnodes: int
    host_id: str
    # What the scheduler has given this host.
    devices: int | None
    topology: str
    # One of these two is set: whom to join, or where to listen as the coordinator.
    coordinators: tuple[Address, ...]
    listen: Address | None


def find_whereabouts(
    flags: Mapping[str, Any], script: str, say: Callable[[str], None]
) -> Whereabouts:
    variables = {"HOSTNAME": socket.gethostname(), **os.environ}
    found = _detect(flags, variables, say)
    if found and not found.runs_everywhere:
        # Nothing has started an agent on the allocation's other nodes.
        found = replace(found, hosts=("",), index=0, job="", devices=found.devices[:1])
    cluster = found or Cluster("", ("",), index=None)

    if not cluster.hosts and flags["nnodes"] is None:
        raise UsageError(
            f"{cluster.source} doesn't say how many hosts there are.\n"
            f"{cluster.advice} Or give --nnodes."
        )
    spares = flags["spares"]
    min_nodes, nnodes = flags["nnodes"] or (_hosts_to_use(cluster, spares),) * 2
    listed = _first(cluster.index, flags["node_rank"])
    # Who embeds the coordinator must follow from whatever named its machine.
    index = _first(flags["node_rank"], listed) if "MASTER_ADDR" in variables else listed
    ours = slice(0, 0) if listed is None or listed < 0 else slice(listed, listed + 1)
    job = _first(flags["job"], f"{_user()}-{cluster.job or script}"[:MAX_NAME_LENGTH])

    coordinators: tuple[Address, ...] = ()
    listen = None
    if flags["coordinator"] is not None:
        coordinators = parse_addresses(flags["coordinator"])
    elif nnodes + spares == 1:
        listen = Address("127.0.0.1", 0)
    else:
        coordinators, listen = _embedding(cluster, index, job, variables)

    if found:
        which = "" if listed is None else f", of which this is number {listed}"
        say(f"from {found.source}: job {job}, {count(nnodes + spares, 'host')}{which}")
    known_id = cluster.host_id or "".join(cluster.hosts[ours]) or socket.gethostname()
    return Whereabouts(
        job=job,
        min_nodes=min_nodes,
        nnodes=nnodes,
        host_id=_first(flags["host_id"], known_id),
        devices=_first(*cluster.devices[ours], None),
        topology=flags["topology"] or cluster.topology,
        coordinators=coordinators,
        listen=listen,
    )


def _hosts_to_use(cluster: Cluster, spares: int) -> int:
    if not cluster.source:
        return 1
    if spares >= len(cluster.hosts):
        given = count(len(cluster.hosts), "host")
        raise UsageError(f"--spares is {spares}, but {cluster.source} gave only {given}.")
    return len(cluster.hosts) - max(0, spares)


def _detect(
    flags: Mapping[str, Any], variables: Mapping[str, str], say: Callable[[str], None]
) -> Cluster | None:
    try:
        return None if flags["standalone"] else detect(variables)
    except UsageError as error:
        if flags["nnodes"] == (1, 1) or (flags["nnodes"] and flags["coordinator"]):
            say(f"going by the flags alone: {error}")
            return None
        raise UsageError(f"{error}\n--standalone ignores the scheduler's variables.") from None


def _embedding(
    cluster: Cluster, index: int | None, job: str, variables: Mapping[str, str]
) -> tuple[tuple[Address, ...], Address | None]:
    """The first host runs the coordinator, on a port that all can work out."""
    machine = variables.get("MASTER_ADDR") or cluster.first_machine
    if not cluster.source and not index and not (machine and index == 0):
        return (), Address("0.0.0.0", 0)
    if not machine or index is None:
        advice = cluster.advice or "Set MASTER_ADDR to the first host."
        raise UsageError(
            f"we can't tell which host runs the coordinator.\n{advice} Or give --coordinator."
        )
    usual = _PORTS[zlib.crc32(job.encode(errors="replace")) % len(_PORTS)]
    port = number(variables, "MASTER_PORT", 1, 2**16 - 1) or usual
    is_local = machine == "localhost" or is_loopback(machine)
    if index == 0:
        return (), Address("127.0.0.1" if is_local else "0.0.0.0", port)
    return (Address("127.0.0.1" if is_local else machine, port),), None


def _first(*choices: Any) -> Any:
    return next((choice for choice in choices if choice is not None), None)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under a uid that has no name.
        return str(os.getuid())

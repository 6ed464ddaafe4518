"""Which job this agent is in, and with whom: from its flags, and then from the scheduler."""

from __future__ import annotations

import getpass
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from meshcoord_agent.config.coordinator_address import (
    CoordinatorLocation,
    endpoint_of,
    is_static,
    locate_coordinator,
)
from meshcoord_agent.config.flags import Flags
from meshcoord_agent.output.agent_log import LogFunction
from meshcoord_common.schedulers import detect
from meshcoord_common.schedulers.cluster import Cluster
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import MAX_NAME_LENGTH
from meshcoord_protocol.text import count


@dataclass(frozen=True)
class JobIdentity:
    job: str
    min_nodes: int
    nnodes: int
    host_id: str
    # What the scheduler has given this host.
    devices: int | None
    topology: str
    coordinator_location: CoordinatorLocation
    node_rank: int | None
    job_is_explicit: bool
    # Not even a scheduler has named it.
    job_is_guessed: bool


def find_job_identity(
    flags: Flags, script: str, is_host: bool | None, say: LogFunction
) -> JobIdentity:
    variables = {"HOSTNAME": socket.gethostname(), **os.environ}
    found = _detect(flags, variables, say)
    if found and not found.runs_everywhere:
        # Nothing has started an agent on the allocation's other nodes.
        found = replace(found, hosts=("",), index=0, job="", devices=found.devices[:1])
    cluster = found or Cluster("", ("",), index=None)

    if not cluster.hosts and flags.nnodes is None:
        raise UsageError(
            f"{cluster.source} doesn't say how many hosts there are.\n"
            f"{cluster.advice} Or give --nnodes."
        )
    spares = flags.spares
    min_nodes, nnodes = flags.nnodes or (_hosts_to_use(cluster, spares),) * 2
    if flags.node_rank is not None and not is_static(flags):
        say("--node-rank has no effect: it is for a static rendezvous")
        flags = replace(flags, node_rank=None)
    listed = _first(cluster.index, flags.node_rank)
    ours = slice(0, 0) if listed is None or listed < 0 else slice(listed, listed + 1)

    endpoint = endpoint_of(flags, say)
    named = _first(flags.job, None if flags.standalone else flags.rdzv_id or None)
    derived = f"{_user()}-{cluster.job or script}"[:MAX_NAME_LENGTH]
    if endpoint and flags.coordinator is None and nnodes + spares > 1:
        # As under torchrun, whoever comes to the endpoint belongs, whatever its user or script.
        derived = f"port-{endpoint.port}"
    job = _first(named, derived)
    coordinator_location = locate_coordinator(
        flags, endpoint, is_host, cluster, nnodes + spares, job, variables
    )

    if found:
        which = "" if listed is None else f", of which this is number {listed}"
        say(
            f"from {found.source}: job {job}, {count(nnodes + spares, 'host')}{which}",
            is_routine=True,
        )
    known_id = cluster.host_id or "".join(cluster.hosts[ours]) or socket.gethostname()
    return JobIdentity(
        job=job,
        min_nodes=min_nodes,
        nnodes=nnodes,
        host_id=_first(flags.host_id, known_id),
        devices=_first(*cluster.devices[ours], None),
        topology=flags.topology or cluster.topology,
        coordinator_location=coordinator_location,
        node_rank=flags.node_rank if min_nodes == nnodes else None,
        job_is_explicit=named is not None,
        job_is_guessed=named is None and not cluster.job,
    )


def _hosts_to_use(cluster: Cluster, spares: int) -> int:
    if not cluster.source:
        return 1
    if spares >= len(cluster.hosts):
        given = count(len(cluster.hosts), "host")
        raise UsageError(f"--spares is {spares}, but {cluster.source} gave only {given}.")
    return len(cluster.hosts) - max(0, spares)


def _detect(flags: Flags, variables: Mapping[str, str], say: LogFunction) -> Cluster | None:
    try:
        return None if flags.standalone else detect(variables)
    except UsageError as error:
        says_where = flags.coordinator or flags.rdzv_endpoint or flags.master_addr
        if flags.nnodes == (1, 1) or (flags.nnodes and says_where):
            say(f"going by the flags alone: {error}")
            return None
        raise UsageError(f"{error}\n--standalone ignores the scheduler's variables.") from None


def _first(*choices: Any) -> Any:
    return next((choice for choice in choices if choice is not None), None)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under a uid that has no name.
        return str(os.getuid())

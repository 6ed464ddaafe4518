"""Which job this agent is in, and with whom: from its flags, and then from the scheduler."""

from __future__ import annotations

import contextlib
import getpass
import hashlib
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from meshcoord_agent.config import pod
from meshcoord_agent.config.coordinator_address import (
    CoordinatorLocation,
    Locator,
    endpoint_of,
    is_static,
)
from meshcoord_agent.config.flags import Flags
from meshcoord_agent.config.hostnames import is_localhost
from meshcoord_agent.config.launch_context import is_inside_worker, is_typed_in_step
from meshcoord_agent.config.rdzv_conf import RdzvConf
from meshcoord_agent.output.agent_log import LogFunction
from meshcoord_common.schedulers import detect, kubernetes
from meshcoord_common.schedulers.cluster import Cluster
from meshcoord_protocol.address import Address
from meshcoord_protocol.agent import LaunchHints
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Submission
from meshcoord_protocol.limits import MAX_NAME_LENGTH
from meshcoord_protocol.text import count

# So many of a scheduler's hosts tell the coordinator of all the others. One of them will come.
_HOSTS_THAT_LIST_ALL = 8


@dataclass(frozen=True)
class JobIdentity:
    job: str
    min_nodes: int
    nnodes: int
    host_id: str
    machine: str
    # What the scheduler has given this host.
    devices: int | None
    topology: str
    # Where torchrun would have had its rendezvous.
    endpoint: Address | None
    coordinator_location: CoordinatorLocation
    hints: LaunchHints
    node_rank: int | None
    job_is_explicit: bool
    # Not even a scheduler has named it.
    job_is_guessed: bool
    submission: Submission | None
    # For the user, where the job has other hosts or a scheduler.
    summary: str


def find_job_identity(flags: Flags, script: str, rdzv: RdzvConf, say: LogFunction) -> JobIdentity:
    variables = {name: value for name, value in os.environ.items() if value}
    variables.setdefault("HOSTNAME", socket.gethostname())
    endpoint = endpoint_of(flags, rdzv, say)
    found = _detect(flags, variables, say)
    why_alone = _why_alone(found, flags, endpoint, variables) if found else ""
    if found and why_alone:
        devices, name = found.devices[:1], found.host_id
        found = replace(found, hosts=(name,), index=0, job="", devices=devices)
    cluster = found or Cluster("", ("",), index=None)

    spares = flags.spares
    min_nodes, nnodes = flags.nnodes or (_hosts_to_use(cluster, spares),) * 2
    hosts = nnodes + spares
    if flags.node_rank is not None and not is_static(flags):
        say("--node-rank has no effect: it is for a static rendezvous")
        flags = replace(flags, node_rank=None)
    listed = _first(cluster.index, flags.node_rank)
    ours = slice(0, 0) if listed is None or listed < 0 else slice(listed, listed + 1)

    named = _first(flags.job, None if flags.standalone else flags.rdzv_id or None)
    namespace, submission = pod.find_namespace(variables), None
    # It is a whole job, on a coordinator to which pods just like it may come, as in a sweep.
    is_lone_pod = pod.is_in_pod(variables) and hosts == 1 and flags.coordinator is not None
    is_lone_pod = is_lone_pod and not is_inside_worker(variables)
    if is_lone_pod or (pod.is_in_job(variables) and not why_alone):
        name, uid = kubernetes.job_name(variables), variables.get("JOB_UID", "")
        submission = Submission(name, namespace, uid)
    derived = f"{_user()}-{cluster.job or script}"
    if submission:
        derived = cluster.job or (submission.name if flags.coordinator else "") or derived
    # Other namespaces may use the same coordinator.
    suffix = f".{namespace}" if namespace and (submission or flags.coordinator) else ""
    if is_lone_pod and "JOB_COMPLETION_INDEX" in variables:
        which = variables["HOSTNAME"].removeprefix(f"{derived}-")
        suffix = suffix if which == "0" else f"_{which}{suffix}"
    derived = derived[: MAX_NAME_LENGTH - len(suffix)] + suffix
    if (endpoint or rdzv.store != "tcp") and flags.coordinator is None and hosts > 1:
        # As under torchrun, whoever comes to the endpoint belongs, whatever its user or script.
        derived = f"port-{endpoint.port}" if endpoint else f"{rdzv.store}-store"
    job = _first(named, derived)
    location = Locator(flags, rdzv, endpoint, cluster, job, variables, say).locate(hosts)

    summary = f"job {job}, {count(hosts, 'host')}" if found or hosts > 1 else ""
    if found:
        which = f", of which this is number {listed}" if listed in range(hosts) else ""
        why = f", as {why_alone}" if why_alone and hosts == 1 else which
        summary = f"from {found.source}: {summary}{why}"
    lists_all = hosts > 1 and not flags.host_id and cluster.index in range(_HOSTS_THAT_LIST_ALL)
    known_id = cluster.host_id or "".join(cluster.hosts[ours]) or socket.gethostname()
    return JobIdentity(
        job=job,
        min_nodes=min_nodes,
        nnodes=nnodes,
        host_id=_first(flags.host_id, known_id),
        machine=cluster.machine or _machine(),
        devices=_first(*cluster.devices[ours], None),
        topology=flags.topology or cluster.topology,
        endpoint=endpoint,
        coordinator_location=location,
        hints=LaunchHints(
            tuple(filter(None, cluster.hosts)) if lists_all else (), location.if_alone
        ),
        node_rank=flags.node_rank if min_nodes == nnodes else None,
        job_is_explicit=named is not None,
        job_is_guessed=named is None and not cluster.job,
        submission=submission,
        summary=summary,
    )


def _why_alone(
    cluster: Cluster, flags: Flags, endpoint: Address | None, variables: Mapping[str, str]
) -> str:
    """Why the scheduler's other hosts are no part of this launch. Empty if they are."""
    if not cluster.runs_everywhere:
        return "srun has not started it"
    if flags.nnodes:
        return ""
    if is_inside_worker(variables):
        return "a worker has started it"
    if cluster.source == "Slurm" and is_typed_in_step(variables):
        return "it was typed in one task's shell"
    if not cluster.hosts:
        return f"nothing says how many there are. {cluster.advice} Or give --nnodes"
    if endpoint and not flags.coordinator:
        is_private = is_localhost(endpoint.host) and not cluster.is_one_machine
        if is_private or not endpoint.port:
            return f"no other could find {endpoint}"
    return ""


def _hosts_to_use(cluster: Cluster, spares: int) -> int:
    if not cluster.source:
        return 1
    if spares >= len(cluster.hosts):
        given = count(len(cluster.hosts), "host")
        raise UsageError(f"--spares is {spares}, but {cluster.source} gave only {given}.")
    return len(cluster.hosts) - max(0, spares)


def _detect(flags: Flags, variables: Mapping[str, str], say: LogFunction) -> Cluster | None:
    try:
        return None if flags.standalone or flags.launcher else detect(variables)
    except UsageError as error:
        says_where = flags.coordinator or flags.rdzv_endpoint or flags.master_addr
        if flags.nnodes == (1, 1) or (flags.nnodes and says_where):
            say(f"going by the flags alone: {error}")
            return None
        raise UsageError(f"{error}\n--standalone ignores the scheduler's variables.") from None


def _machine() -> str:
    """What agents have in common only on one machine, or in one container."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        marks.append(os.readlink("/proc/self/ns/net"))
    return hashlib.sha256(os.fsencode("".join(marks))).hexdigest()[:12]


def _first(*choices: Any) -> Any:
    return next((choice for choice in choices if choice is not None), None)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under a uid that has no name.
        return str(os.getuid())

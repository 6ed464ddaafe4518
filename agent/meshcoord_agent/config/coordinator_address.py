"""Where an agent finds its coordinator, or runs it: from our flags, torchrun's, or a scheduler."""

from __future__ import annotations

import contextlib
import re
import socket
import subprocess
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from meshcoord_agent.config.flags import Flags
from meshcoord_common.schedulers.cluster import Cluster
from meshcoord_common.schedulers.variables import number
from meshcoord_protocol.address import DEFAULT_PORT, Address, is_loopback, parse_addresses
from meshcoord_protocol.errors import UsageError

_BACKENDS = (None, "static", "c10d")
_MASTER_PORT = 29500
# Below the kernel's range for outgoing connections.
_PORTS = range(20_000, 29_000)
_EVERYWHERE, _LOOPBACK = "0.0.0.0", "127.0.0.1"


@dataclass(frozen=True)
class CoordinatorLocation:
    """The coordinators to join, and the address at which to run one.

    With both, we run the coordinator unless another agent here is quicker to the port.
    """

    join: tuple[Address, ...] = ()
    listen: Address | None = None
    # The name under which other hosts look for us there, if we know it.
    known_as: str = ""


def is_static(flags: Flags) -> bool:
    """Whether --node-rank and --master-port count, as torchrun has it."""
    is_alone = flags.standalone and flags.nnodes in (None, (1, 1))
    return flags.rdzv_backend in (None, "static") and not is_alone


def endpoint_of(flags: Flags, say: Callable[[str], None]) -> Address | None:
    """Where torchrun's flags put the rendezvous, if they do."""
    if flags.standalone:
        return None
    if flags.rdzv_backend not in _BACKENDS:
        say(f"--rdzv-backend {flags.rdzv_backend} has no effect: we have static and c10d")
        return None
    if flags.rdzv_endpoint:
        return Address.parse(
            flags.rdzv_endpoint, _MASTER_PORT if is_static(flags) else DEFAULT_PORT
        )
    if flags.master_addr:
        host = flags.master_addr.strip("[]")
        return Address.parse(str(Address(host, flags.master_port or _MASTER_PORT)))
    return None


def locate_coordinator(
    flags: Flags,
    endpoint: Address | None,
    is_host: bool | None,
    cluster: Cluster,
    hosts: int,
    job: str,
    variables: Mapping[str, str],
) -> CoordinatorLocation:
    if flags.coordinator is not None:
        return CoordinatorLocation(parse_addresses(flags.coordinator))
    # A c10d endpoint on another machine may be a coordinator that is there for its own sake.
    if hosts == 1 and (not endpoint or is_static(flags) or _is_this_machine(endpoint.host)):
        return CoordinatorLocation(listen=Address(_LOOPBACK, 0))
    if endpoint:
        return _at_endpoint(flags, endpoint, is_host, cluster)
    return _on_first_host(flags, is_host, cluster, job, variables)


def _at_endpoint(
    flags: Flags, endpoint: Address, is_host: bool | None, cluster: Cluster
) -> CoordinatorLocation:
    # Even for localhost: the other hosts may have been given this machine's real name.
    listen = Address(_EVERYWHERE, endpoint.port)
    if is_host is None and is_static(flags) and not (cluster.source and flags.node_rank is None):
        is_host = not flags.node_rank
    if is_host is not None:
        return (
            CoordinatorLocation((), listen, endpoint.host)
            if is_host
            else CoordinatorLocation((endpoint,))
        )
    return CoordinatorLocation(
        (endpoint,), listen if _is_this_machine(endpoint.host) else None, endpoint.host
    )


def _on_first_host(
    flags: Flags, is_host: bool | None, cluster: Cluster, job: str, variables: Mapping[str, str]
) -> CoordinatorLocation:
    """A coordinator on the scheduler's first host, at a port that every agent can work out."""
    node_rank = flags.node_rank
    machine = variables.get("MASTER_ADDR") or cluster.first_machine
    port = flags.master_port or number(variables, "MASTER_PORT", 1, 2**16 - 1)
    # Who embeds the coordinator must follow from whatever named its machine.
    indices = (
        (node_rank, cluster.index) if "MASTER_ADDR" in variables else (cluster.index, node_rank)
    )
    index = next((index for index in indices if index is not None), None)

    if not cluster.source and flags.rdzv_backend not in _BACKENDS:
        raise UsageError("we can't tell where the coordinator is. Give --coordinator.")
    if not cluster.source and (index is None or not machine):
        if flags.rdzv_backend == "c10d":
            return _at_endpoint(flags, Address(_LOOPBACK), is_host, cluster)
        if index is None and not port:
            return CoordinatorLocation(listen=Address(_EVERYWHERE, 0))
        return _at_endpoint(flags, Address(_LOOPBACK, port or _MASTER_PORT), is_host, cluster)
    if not machine or index is None:
        advice = cluster.advice or "Set MASTER_ADDR to the first host."
        raise UsageError(
            f"we can't tell which host runs the coordinator.\n{advice} Or give --coordinator."
        )
    port = port or _PORTS[zlib.crc32(job.encode(errors="replace")) % len(_PORTS)]
    is_local = machine == "localhost" or is_loopback(machine)
    if index == 0:
        return CoordinatorLocation(
            (), Address(_LOOPBACK if is_local else _EVERYWHERE, port), machine
        )
    if "SLURM_JOB_ID" in variables and not is_local and not ips_of(machine):
        machine = _slurms_address_for(machine)
    return CoordinatorLocation((Address(_LOOPBACK if is_local else machine, port),))


def ips_of(host: str) -> list[str]:
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
        return [str(where[0]) for *_, where in sorted(found, key=lambda entry: entry[0])]
    return []


def _is_this_machine(host: str) -> bool:
    ours = socket.gethostname()
    if host in ("localhost", ours, ours.partition(".")[0]) or host.partition(".")[0] == ours:
        return True
    for ip in ips_of(host):
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe,
        ):
            probe.bind((ip, 0))
            return True
    return False


def _slurms_address_for(node: str) -> str:
    """A node's name in Slurm need not be in DNS."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["scontrol", "show", "node", node]
        shown = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
        if address := re.search(r"\bNodeAddr=(\S+)", shown):
            return address[1]
    return node

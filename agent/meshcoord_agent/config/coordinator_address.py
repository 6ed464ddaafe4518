"""Where an agent finds its coordinator, or runs it: from our flags, torchrun's, or a scheduler."""

from __future__ import annotations

import atexit
import contextlib
import re
import socket
import subprocess
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from meshcoord_agent.config.flags import Flags
from meshcoord_agent.config.hostnames import (
    ips_of,
    is_localhost,
    is_our_name,
    is_this_machine,
    wait_for_ips,
)
from meshcoord_agent.config.meeting_points import EtcdKey, MeetingPoint, SharedFile
from meshcoord_agent.config.rdzv_conf import ETCD_BACKENDS, RdzvConf
from meshcoord_common.schedulers.cluster import Cluster
from meshcoord_common.schedulers.variables import number
from meshcoord_protocol.address import DEFAULT_PORT, Address, is_loopback, parse_addresses
from meshcoord_protocol.errors import UsageError

_BACKENDS = (None, "static", "c10d", *ETCD_BACKENDS)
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
    # Where we have told them so, if their flags don't.
    meeting_point: MeetingPoint | None = None
    # The likely mistake if no other host comes, and if there is no coordinator to join.
    if_alone: str = ""
    if_missing: str = ""


def is_static(flags: Flags) -> bool:
    """Whether --node-rank and --master-port count, as torchrun has it."""
    is_alone = flags.standalone and flags.nnodes in (None, (1, 1))
    return flags.rdzv_backend in (None, "static") and not is_alone


def torchruns_backend(flags: Flags) -> str:
    backend = flags.rdzv_backend or "static"
    is_alone = not (flags.rdzv_endpoint or flags.master_port) and flags.nnodes in (None, (1, 1))
    return "c10d" if flags.standalone or (backend == "static" and is_alone) else backend


def endpoint_of(flags: Flags, rdzv: RdzvConf, say: Callable[[str], None]) -> Address | None:
    """Where torchrun's flags put the rendezvous, if they do."""
    if flags.standalone or rdzv.store != "tcp":
        return None
    if flags.rdzv_backend not in _BACKENDS:
        say(f"--rdzv-backend {flags.rdzv_backend} has no effect: we have static, c10d and etcd")
        return None
    if text := (flags.rdzv_endpoint or "").strip():
        if text.count(":") > 1 and "[" not in text:
            text = "[{}]:{}".format(*text.rsplit(":", 1))
        return Address.parse(text, _MASTER_PORT if is_static(flags) else DEFAULT_PORT)
    if host := (flags.master_addr or "").strip().strip("[]"):
        return Address.parse(str(Address(host, flags.master_port or _MASTER_PORT)))
    return None


@dataclass(frozen=True)
class Locator:
    """All that decides where the coordinator is."""

    flags: Flags
    rdzv: RdzvConf
    endpoint: Address | None
    cluster: Cluster
    job: str
    variables: Mapping[str, str]
    say: Callable[[str], None]

    def locate(self, hosts: int) -> CoordinatorLocation:
        flags, endpoint = self.flags, self.endpoint
        if flags.coordinator is not None:
            return CoordinatorLocation(parse_addresses(flags.coordinator))
        if hosts == 1 and not self._may_name_a_coordinator():
            return CoordinatorLocation(listen=Address(_LOOPBACK, 0))
        if self.rdzv.store == "etcd":
            conf, timeout = self.rdzv.etcd, self.rdzv.join_timeout
            return self._through(
                EtcdKey(flags.rdzv_endpoint or "", self.job, conf, timeout, self.say)
            )
        if self.rdzv.store == "file" and flags.rdzv_endpoint:
            return self._through(SharedFile(flags.rdzv_endpoint, self.job))
        return self._at(endpoint) if endpoint else self._on_first_host()

    def _may_name_a_coordinator(self) -> bool:
        """A c10d endpoint on another machine may be one that is there for its own sake."""
        flags, endpoint = self.flags, self.endpoint
        if not (endpoint and flags.rdzv_endpoint) or is_static(flags) or self.rdzv.is_host:
            return False
        return not self._is_here(endpoint)

    def _is_here(self, endpoint: Address) -> bool:
        if not is_our_name(endpoint.host):
            flag = "--rdzv-endpoint" if self.flags.rdzv_endpoint else "--master-addr"
            wait_for_ips(endpoint.host, flag, self.rdzv.join_timeout, self.say)
        return is_this_machine(endpoint.host)

    def _at(self, endpoint: Address) -> CoordinatorLocation:
        flags, is_host = self.flags, self.rdzv.is_host
        goes_by_rank = is_static(flags) and (
            flags.node_rank is not None or (is_host is None and not self.cluster.source)
        )
        if goes_by_rank:
            is_host = not flags.node_rank
        # Even for localhost: the other hosts may have been given this machine's real name.
        listen = Address(_EVERYWHERE, endpoint.port)
        if is_host or (is_host is None and self._is_here(endpoint)):
            why = _if_alone(endpoint, goes_by_rank, is_static(flags))
            return CoordinatorLocation(
                () if is_host else (endpoint,), listen, endpoint.host, None, why
            )
        who = "has --node-rank 0" if goes_by_rank else "is on that machine, or has is_host=1,"
        why = f"The agent that {who} runs it. Check that there is one, and the firewalls."
        return CoordinatorLocation((endpoint,), if_missing=why)

    def _through(self, meeting_point: MeetingPoint) -> CoordinatorLocation:
        # It keeps the port from other use, and doesn't hinder our coordinator.
        atexit.register((holder := socket.socket()).close)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((_EVERYWHERE, 0))
        name = (self.flags.local_addr or socket.gethostname()).strip("[]")
        first = meeting_point.claim(ours := Address(name, holder.getsockname()[1]))
        if first == ours:
            why = (
                f"Every host needs the same --rdzv-endpoint and --rdzv-id, and must reach {ours}. "
                "--local-addr gives another address."
            )
            return CoordinatorLocation(
                (), replace(ours, host=_EVERYWHERE), name, meeting_point, why
            )
        if is_our_name(first.host) and not ips_of(first.host):
            first = replace(first, host=_LOOPBACK)
        why = "That is the first agent's hostname. If it won't do, give each agent a --local-addr."
        return CoordinatorLocation((first,), if_missing=why)

    def _on_first_host(self) -> CoordinatorLocation:
        """A coordinator on the scheduler's first host, at a port that every agent can work out."""
        flags, cluster, variables = self.flags, self.cluster, self.variables
        machine = variables.get("MASTER_ADDR") or cluster.first_machine
        port = flags.master_port or number(variables, "MASTER_PORT", 1, 2**16 - 1)
        # Who embeds the coordinator must follow from whatever named its machine.
        indices = (flags.node_rank, cluster.index)[:: 1 if "MASTER_ADDR" in variables else -1]
        index = next((index for index in indices if index is not None), None)

        if not cluster.source and flags.rdzv_backend not in _BACKENDS:
            raise UsageError("we can't tell where the coordinator is. Give --coordinator.")
        if not cluster.source and (index is None or not machine):
            if flags.rdzv_backend == "c10d":
                return self._at(Address(_LOOPBACK))
            if index is None and not port:
                return CoordinatorLocation(listen=Address(_EVERYWHERE, 0))
            return self._at(Address(_LOOPBACK, port or _MASTER_PORT))
        if not machine or index is None:
            advice = cluster.advice or "Set MASTER_ADDR to the first host."
            raise UsageError(
                f"we can't tell which host runs the coordinator.\n{advice} Or give --coordinator."
            )
        port = port or _PORTS[zlib.crc32(self.job.encode(errors="replace")) % len(_PORTS)]
        is_local = machine == "localhost" or is_loopback(machine)
        if index == 0:
            listen = Address(_LOOPBACK if is_local else _EVERYWHERE, port)
            why = _if_alone(Address(machine, port), True, True) if flags.node_rank == 0 else ""
            return CoordinatorLocation((), listen, machine, if_alone=why)
        why = f"The first host's agent runs it. See what that has printed, on {machine}."
        if "SLURM_JOB_ID" in variables and not is_local and not ips_of(machine):
            machine = _slurms_address_for(machine)
        if flags.job or flags.rdzv_id:
            why += " Every host needs the same --job or --rdzv-id."
        there = Address(_LOOPBACK if is_local else machine, port)
        return CoordinatorLocation((there,), if_missing=why)


def _if_alone(endpoint: Address, goes_by_rank: bool, is_static: bool) -> str:
    flag = "--master-addr" if is_static else "--rdzv-endpoint"
    ranks = (
        "Each host needs a --node-rank of its own: one that has 0, or none, waits for the others."
    )
    if goes_by_rank and ips_of(endpoint.host) and not is_this_machine(endpoint.host):
        return f"This host has node rank 0, but {flag} {endpoint.host} is another machine. {ranks}"
    address = f"Every host needs this machine's address in {flag}"
    if is_localhost(endpoint.host):
        address += f", and not {endpoint.host}"
    return f"{ranks} {address}." if goes_by_rank else f"{address}."


def _slurms_address_for(node: str) -> str:
    """A node's name in Slurm need not be in DNS."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["scontrol", "show", "node", node]
        shown = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
        if address := re.search(r"\bNodeAddr=(\S+)", shown):
            return address[1]
    return node

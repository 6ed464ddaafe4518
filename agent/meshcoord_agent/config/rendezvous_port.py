"""The port for the TCPStore or JAX's service. A script may name the one in torchrun's flags."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, replace

from meshcoord_agent.config.coordinator_address import is_static, torchruns_backend
from meshcoord_agent.config.flags import Flags
from meshcoord_agent.config.hostnames import is_localhost
from meshcoord_agent.config.job_identity import JobIdentity
from meshcoord_agent.script.command import Command
from meshcoord_protocol.address import DEFAULT_PORT


@dataclass(frozen=True)
class RendezvousPort:
    # 0 takes a free one.
    number: int = 0
    # If it is taken, a free one will do.
    is_optional: bool = False
    # The script may dial it by this machine's name, though the job has no other.
    is_public: bool = False
    # The user wants rank 0 to run the TCPStore, and so to choose any port.
    is_rank_0s: bool = False


def choose_rendezvous_port(flags: Flags, identity: JobIdentity, command: Command) -> RendezvousPort:
    is_unshared = os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1"
    port = RendezvousPort(is_rank_0s=is_unshared and torchruns_backend(flags) != "static")
    if flags.rendezvous_port:
        return replace(port, number=flags.rendezvous_port)
    if identity.nnodes + flags.spares > 1 and not flags.coordinator:
        return port  # The embedded coordinator has the port in the flags, and shares it.

    endpoint, dialled = identity.endpoint, _hosts_in_urls(command)
    is_public = not all(map(is_localhost, [*dialled, *([endpoint.host] if endpoint else [])]))
    if flags.master_port and is_static(flags):
        return replace(port, number=flags.master_port, is_public=is_public)
    is_ours = flags.rdzv_endpoint and identity.coordinator_location.listen
    # The usual port is left to coordinators, unless the script may want it.
    if is_ours and endpoint and endpoint.port and (dialled or endpoint.port != DEFAULT_PORT):
        return replace(port, number=endpoint.port, is_optional=True, is_public=is_public)
    return port


def _hosts_in_urls(command: Command) -> list[str]:
    """Of each tcp:// in the script or its arguments. One that the script computes is empty."""
    text = " ".join(command.arguments)
    with contextlib.suppress(OSError):
        text += command.source.read_text("utf-8", "replace") if command.source else ""
    return re.findall(r"tcp://([\w.-]*)", text)

"""What `meshrun` was asked to do, checked and with its defaults filled in."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from meshcoord_agent.command import Command
from meshcoord_protocol.address import Address
from meshcoord_protocol.agent import Join


@dataclass(frozen=True)
class Options:
    command: Command
    join: Join
    # None to embed one.
    coordinator: Address | None
    job_is_explicit: bool
    mesh_is_explicit: bool
    # As far as its source shows.
    imports_torch: bool
    shutdown_timeout: float
    token_file: Path | None
    insecure: bool

"""The part of `meshrun`'s options on which the core's decisions depend."""

from __future__ import annotations

from dataclasses import dataclass

from meshcoord_protocol.job import Accelerator, JobSpec


@dataclass(frozen=True)
class Settings:
    job: str
    spec: JobSpec
    # As they were offered in Join.
    accelerators: tuple[Accelerator, ...] = ()
    shutdown_timeout: float | None = None
    mesh_is_explicit: bool = False
    # A worker may be a shell, with the script as its child.
    is_wrapped: bool = False
    # What to check if the agent that should embed the coordinator can't be reached.
    if_no_coordinator: str = ""
    # All hosts' messages go to one terminal, as under --hosts.
    shares_terminal: bool = False
    # What the script leaves running would be killed when the agent exits, as in a pod.
    awaits_leftovers: bool = False

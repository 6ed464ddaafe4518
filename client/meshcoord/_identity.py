"""Where this process stands in its job, according to whatever launched it."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from meshcoord._agent_link import AgentLink
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Assignment, JobSpec, Mode, Runtime, devices_of_worker
from meshcoord_protocol.mesh import DEFAULT_MESH, Mesh
from meshcoord_protocol.rules.compatibility import default_mode
from meshcoord_protocol.rules.runtime_detection import runtime_of
from meshcoord_protocol.worker import Briefing, Hello

# Each launcher's names for the rank, the world size, the local rank and the host's rank.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", ""),
    # Not SLURM_NTASKS, which a batch script has even though it is one process.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NODEID"),
)


@dataclass(frozen=True)
class WorkerIdentity:
    rank: int
    world_size: int
    # None if the launcher doesn't say.
    local_rank: int | None
    host_rank: int
    generation: int
    runtime: Runtime
    mode: Mode
    # With no agent, a -1 is left for the runtime to fill in once it has counted the devices.
    mesh: Mesh
    rendezvous: Address | None
    # These are known only under an agent.
    spec: JobSpec | None = None
    assignment: Assignment | None = None

    @property
    def local_devices(self) -> range | None:
        """Which of the host's devices this worker was assigned."""
        if self.assignment is None or self.local_rank is None:
            return None
        return devices_of_worker(self.mode, self.local_rank, self.assignment.devices)

    @property
    def positions(self) -> list[int]:
        """Where the plan puts this worker's devices in the mesh."""
        if self.assignment and self.local_devices:
            return [self.assignment.first_device + device for device in self.local_devices]
        return [self.rank]


def find_identity(
    agent: AgentLink | None,
    mesh: Mesh | None = None,
    runtime: Runtime | None = None,
    mode: Mode | None = None,
    is_init: bool = True,
) -> WorkerIdentity:
    """This worker's identity: from the agent, another launcher's variables, or a world of one."""
    if agent:
        return _from_agent(agent, mesh, is_init)
    return _from_variables(mesh or DEFAULT_MESH, runtime or _imported_runtime(), mode)


def _from_agent(agent: AgentLink, asked: Mesh | None, is_init: bool) -> WorkerIdentity:
    briefing = agent.ask(Hello(is_init))
    assert isinstance(briefing, Briefing)
    assignment = briefing.assignment
    mesh = asked.resolve(assignment.mesh.size) if asked else assignment.mesh
    if briefing.mesh_is_explicit and mesh != assignment.mesh:
        source = "the last restart's mesh" if assignment.mesh_was_replaced else "meshrun's --mesh"
        raise UsageError(
            f"init(mesh='{asked}') contradicts {source}, which gave {assignment.mesh}. "
            "Set the mesh in one place."
        )
    return WorkerIdentity(
        rank=assignment.ranks[agent.local_rank],
        world_size=assignment.world_size,
        local_rank=agent.local_rank,
        host_rank=assignment.host_rank,
        generation=assignment.generation,
        runtime=briefing.spec.runtime,
        mode=assignment.mode,
        mesh=mesh,
        rendezvous=assignment.master,
        spec=briefing.spec,
        assignment=assignment,
    )


def _from_variables(mesh: Mesh, runtime: Runtime, mode: Mode | None) -> WorkerIdentity:
    names = next((names for names in _LAUNCHERS if names[1] in os.environ), ("",) * 4)
    rank, world_size, local_rank, host_rank = map(_number, names)
    if world_size is None or (world_size == 1 and not rank):
        rank, world_size, local_rank = 0, 1, local_rank or 0
    if rank is None or rank >= world_size:
        raise UsageError(f"{names[1]} is {world_size}, so {names[0]} must be a number below that.")
    host, port = os.environ.get("MASTER_ADDR"), _number("MASTER_PORT")
    return WorkerIdentity(
        rank=rank,
        world_size=world_size,
        local_rank=local_rank,
        host_rank=host_rank or 0,
        generation=_number("TORCHELASTIC_RESTART_COUNT") or 0,
        runtime=runtime,
        # These launchers are nearly always used to start a process for each device.
        mode=mode or (default_mode(runtime) if world_size == 1 else Mode.PER_DEVICE),
        mesh=mesh,
        rendezvous=Address(host, port) if host and port else None,
    )


def _imported_runtime() -> Runtime:
    ambiguous = "both jax and torch are imported. Say which: init(runtime='jax') or 'torch'."
    return runtime_of(list(sys.modules), ambiguous) or Runtime.TORCH


def _number(variable: str) -> int | None:
    if (text := os.environ.get(variable)) is None:
        return None
    if not text.strip().isdecimal():
        raise UsageError(f"{variable} is {text!r}, but must be a whole number.")
    return int(text)

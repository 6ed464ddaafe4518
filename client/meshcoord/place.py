"""Where this process stands in its job, according to whatever launched it."""

from __future__ import annotations

import os
from dataclasses import dataclass

from meshcoord.agent_link import AgentLink
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Mode, Runtime
from meshcoord_protocol.mesh import DEFAULT_MESH, Mesh
from meshcoord_protocol.worker import Briefing, Hello


@dataclass(frozen=True)
class Place:
    rank: int
    world_size: int
    local_rank: int
    host_rank: int
    generation: int
    runtime: Runtime
    mode: Mode
    mesh: Mesh


def find_place(agent: AgentLink | None, mesh: str | None) -> Place:
    """From the agent; else from torchrun's variables; else a world of one."""
    asked = None if mesh is None else Mesh.parse(mesh)
    return _from_agent(agent, asked) if agent else _from_variables(asked or DEFAULT_MESH)


def _from_agent(agent: AgentLink, asked: Mesh | None) -> Place:
    briefing = agent.ask(Hello())
    assert isinstance(briefing, Briefing)
    assignment = briefing.assignment
    mesh = asked.resolve(assignment.world_size) if asked else assignment.mesh
    if briefing.mesh_is_explicit and mesh != assignment.mesh:
        raise UsageError(
            f"init(mesh='{asked}') contradicts meshrun's --mesh, which gave {assignment.mesh}. "
            "Set the mesh in one place."
        )
    return Place(
        rank=assignment.ranks[agent.local_rank],
        world_size=assignment.world_size,
        local_rank=agent.local_rank,
        host_rank=assignment.host_rank,
        generation=assignment.generation,
        runtime=briefing.runtime,
        mode=assignment.mode,
        mesh=mesh,
    )


def _from_variables(mesh: Mesh) -> Place:
    rank, world_size = _number("RANK", 0), _number("WORLD_SIZE", 1)
    if rank >= world_size or (world_size > 1 and "RANK" not in os.environ):
        raise UsageError(f"WORLD_SIZE is {world_size}, so RANK must be set to a number below that.")
    return Place(
        rank=rank,
        world_size=world_size,
        local_rank=_number("LOCAL_RANK", 0),
        host_rank=_number("GROUP_RANK", 0),
        generation=_number("TORCHELASTIC_RESTART_COUNT", 0),
        runtime=Runtime.TORCH,
        mode=Mode.PER_DEVICE,
        mesh=mesh.resolve(world_size),
    )


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, str(default)).strip()
    if not text.isdecimal():
        raise UsageError(f"{variable} is {text!r}, but must be a whole number.")
    return int(text)

"""The values of worker.proto, which documents their fields."""

from __future__ import annotations

from dataclasses import dataclass

from meshcoord_protocol.job import Assignment, BarrierFailure, Report, Runtime

# Holds "SOCKET:LOCAL_RANK". A variable passes through any wrapper script; a descriptor may not.
AGENT_VARIABLE = "MESHCOORD_AGENT"


@dataclass(frozen=True)
class Hello:
    pass


@dataclass(frozen=True)
class EnterBarrier:
    name: str
    timeout: float


@dataclass(frozen=True)
class Raised:
    detail: str
    exit_code: int = 1
    is_exit: bool = False


@dataclass(frozen=True)
class WentCold:
    module: str
    reason: str


Request = Hello | Report | EnterBarrier | Raised | WentCold


@dataclass(frozen=True)
class WorkerRequest:
    local_rank: int
    body: Request | None


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class Briefing:
    assignment: Assignment
    runtime: Runtime
    mesh_is_explicit: bool


Reply = Done | Briefing | BarrierFailure


@dataclass(frozen=True)
class WorkerReply:
    body: Reply | None

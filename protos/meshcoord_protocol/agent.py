"""The values of agent.proto, which documents their fields."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from meshcoord_protocol import limits
from meshcoord_protocol.job import (
    Assignment,
    BarrierFailure,
    Decided,
    Failure,
    Host,
    JobSpec,
    Layout,
    Outcome,
    Rendezvous,
    Variant,
    Worker,
)


@dataclass(frozen=True)
class Join:
    job: str
    spec: JobSpec
    host: Host
    id_is_explicit: bool = False
    run_id: str = ""

    def __post_init__(self) -> None:
        limits.check_name("the job name", self.job)


class Stage(Enum):
    IDLE = auto()
    RUNNING = auto()
    FINISHED = auto()
    HALTED = auto()


@dataclass(frozen=True)
class HostStatus:
    generation: int
    stage: Stage
    rendezvous: Rendezvous | None = None
    workers: tuple[Worker, ...] = ()
    failure: Failure | None = None
    leaving: bool = False
    restart: Layout | None = None


@dataclass(frozen=True)
class Arrival:
    name: str
    ranks: tuple[int, ...]
    expired: bool = False
    payload: bytes = b""
    store_as: str = ""


@dataclass(frozen=True)
class BarrierStatus:
    generation: int
    ended: int
    passed: int
    arrivals: tuple[Arrival, ...] = ()
    exited: tuple[int, ...] = ()
    variants: tuple[Variant, ...] = ()


@dataclass(frozen=True)
class Recall:
    names: tuple[str, ...]


News = HostStatus | BarrierStatus | Recall


@dataclass(frozen=True)
class AgentMessage:
    body: Join | News | None


@dataclass(frozen=True)
class Welcome:
    run_id: str
    host_id: str
    term: int


@dataclass(frozen=True)
class Refusal:
    message: str


@dataclass(frozen=True)
class Wait:
    reason: str
    after: Failure | None = None


@dataclass(frozen=True)
class Prepare:
    generation: int
    address: str


@dataclass(frozen=True)
class Start:
    assignment: Assignment
    after: Failure | None = None
    warnings: tuple[str, ...] = ()


class Urgency(IntEnum):
    GRACEFUL = auto()
    PATIENT = auto()
    PROMPT = auto()
    NOW = auto()


@dataclass(frozen=True)
class Halt:
    generation: int
    urgency: Urgency


@dataclass(frozen=True)
class BarrierResult:
    generation: int
    ended: int
    passed: int
    failures: tuple[BarrierFailure, ...] = ()
    variants: tuple[Variant, ...] = ()


Order = Welcome | Refusal | Wait | Prepare | Start | Halt | Outcome | BarrierResult | Decided


@dataclass(frozen=True)
class CoordinatorMessage:
    body: Order | None

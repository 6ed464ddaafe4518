"""The values of agent.proto, which documents their fields."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from meshcoord_protocol import limits
from meshcoord_protocol.failure import Exits, Failure, Stack, Verdict
from meshcoord_protocol.job import (
    Accelerator,
    Assignment,
    BarrierFailure,
    Decided,
    FeatureOff,
    Host,
    JobSpec,
    Layout,
    Outcome,
    Progress,
    Rendezvous,
    Submission,
    Variant,
    Worker,
)
from meshcoord_protocol.snapshots import Copying, DiskOrder, Holdings, RestoreOffer
from meshcoord_protocol.stalls import Certainty, NonFinite, SequenceState, Workloads
from meshcoord_protocol.version import OURS, Version


@dataclass(frozen=True)
class LocateRequest:
    patient: bool = False
    least_term: int = 0
    known_term: int = 0
    ip: str = ""
    port: int = 0

    def __post_init__(self) -> None:
        limits.check_range("a term", self.known_term, 0, limits.MAX_TERM)


@dataclass(frozen=True)
class Leader:
    term: int
    in_doubt: bool = False


@dataclass(frozen=True)
class Heartbeat:
    seconds: float


@dataclass(frozen=True)
class KnownState:
    term: int = 0
    generation: int = 0
    assignment: Assignment | None = None
    values: tuple[str, ...] = ()
    checksums: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        limits.check_range("a term", self.term, 0, limits.MAX_TERM)
        limits.check_range("a generation", self.generation, 0, limits.MAX_GENERATION)
        limits.check_range("the number of decided values", len(self.values), 0, limits.MAX_VALUES)


@dataclass(frozen=True)
class LaunchHints:
    scheduled: tuple[str, ...] = ()
    if_alone: str = ""

    def __post_init__(self) -> None:
        limits.check_range("the number of hosts", len(self.scheduled), 0, limits.MAX_HOSTS)


@dataclass(frozen=True)
class Join:
    job: str
    spec: JobSpec
    host: Host
    id_is_explicit: bool = False
    run_id: str = ""
    known: KnownState | None = None
    port: int = 0
    job_is_guessed: bool = False
    age: float | None = None
    time: float | None = None
    hints: LaunchHints = field(default_factory=LaunchHints)
    announces: bool = False
    has_coordinator: bool = False
    discards_snapshots: bool = False
    submission: Submission | None = None
    version: Version = OURS

    def __post_init__(self) -> None:
        limits.check_name("the job name", self.job)
        limits.check_range("the time", self.time or 0, -(10**12), 10**12)


class Stage(Enum):
    IDLE = auto()
    RUNNING = auto()
    FINISHED = auto()
    HALTED = auto()


class Overdue(Enum):
    FIRST_STEP = auto()
    NEXT_STEP = auto()


@dataclass(frozen=True)
class Health:
    unhealthy: tuple[Accelerator, ...] = ()


@dataclass(frozen=True)
class HostStatus:
    generation: int
    stage: Stage
    rendezvous: Rendezvous | None = None
    workers: Sequence[Worker] = ()
    failure: Failure | None = None
    leaving: bool = False
    restart: Layout | None = None
    exits: Exits = field(default_factory=Exits)
    finished: bool = False
    signalled: int | None = None
    held_at: int | None = None
    overdue: Overdue | None = None
    health: Health | None = None
    features_off: tuple[FeatureOff, ...] = ()
    non_finite: NonFinite | None = None
    same_workers: bool = False
    unkillable: str = ""
    highest_step: int | None = None
    quiet: tuple[int, ...] = ()
    initialized: bool = False
    failure_age: float = 0.0


@dataclass(frozen=True)
class Stacks:
    generation: int
    number: int
    stacks: tuple[Stack, ...]
    sequences: tuple[SequenceState, ...] = ()
    idle: tuple[float, ...] = ()
    saved_in: str = ""
    certainties: tuple[Certainty, ...] = ()
    rest: tuple[float, ...] = ()
    longest_pause: float = 0.0


@dataclass(frozen=True)
class Arrival:
    name: str
    ranks: tuple[int, ...]
    expired: bool = False
    payload: bytes = b""
    store_as: str = ""

    def __post_init__(self) -> None:
        # A call such as decide() adds its own name to the user's.
        limits.check_name("a barrier's name", self.name, 2 * limits.MAX_NAME_LENGTH)
        limits.check_range("a barrier's bytes", len(self.payload), 0, limits.MAX_VALUE_BYTES)
        if self.store_as:
            limits.check_name("a decided value's name", self.store_as)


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

    def __post_init__(self) -> None:
        limits.check_range("the number of values asked for", len(self.names), 0, limits.MAX_VALUES)


@dataclass(frozen=True)
class LogChunk:
    number: int
    generation: int
    rank: int
    start: int = 0
    data: bytes = b""
    size: int | None = None
    is_closed: bool = False
    file: str = ""
    error: str = ""

    def __post_init__(self) -> None:
        limits.check_range("a log's bytes", len(self.data), 0, limits.MAX_LOG_BYTES)


@dataclass(frozen=True)
class StopJob:
    why: str


@dataclass(frozen=True)
class Measurement:
    rate: float
    digest: str = ""
    model: str = ""

    def __post_init__(self) -> None:
        limits.check_range("a measured rate", self.rate, 0, 1e30)


@dataclass(frozen=True)
class CheckResult:
    number: int
    error: str = ""
    port: int = 0
    measurements: tuple[Measurement, ...] = ()


AgentUpdate = (
    CheckResult
    | LogChunk
    | StopJob
    | (HostStatus | BarrierStatus | Recall | Stacks | Progress | Decided | Workloads | Holdings)
)


@dataclass(frozen=True)
class AgentMessage:
    body: LocateRequest | Join | Heartbeat | AgentUpdate | None
    holdings_first: Holdings | None = None


@dataclass(frozen=True)
class Welcome:
    run_id: str
    host_id: str
    term: int
    embedded: bool = False


@dataclass(frozen=True)
class StoreTrouble:
    why: str


@dataclass(frozen=True)
class Notice:
    message: str
    is_report: bool = False


@dataclass(frozen=True)
class Refusal:
    message: str


@dataclass(frozen=True)
class Wait:
    reason: str
    after: Verdict | None = None
    is_spare: bool = False
    generation: int = 0


@dataclass(frozen=True)
class Prepare:
    generation: int
    address: str


@dataclass(frozen=True)
class Start:
    assignment: Assignment
    after: Verdict | None = None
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
    stop_at: int | None = None


@dataclass(frozen=True)
class Inspect:
    generation: int
    number: int
    save: bool = False


@dataclass(frozen=True)
class BarrierResult:
    generation: int
    ended: int
    passed: int
    failures: tuple[BarrierFailure, ...] = ()
    variants: tuple[Variant, ...] = ()


@dataclass(frozen=True)
class Profile:
    id: str
    steps: int

    def __post_init__(self) -> None:
        limits.check_range("--steps", self.steps, 1, limits.MAX_PROFILED_STEPS)


@dataclass(frozen=True)
class ReadLog:
    number: int
    generation: int
    rank: int
    offset: int = 0
    last: int = 0
    profile: Profile | None = None


@dataclass(frozen=True)
class Announce:
    json: str


@dataclass(frozen=True)
class Deputy:
    is_deputy: bool
    coordinators_host: str = ""


@dataclass(frozen=True)
class CheckPeer:
    address: str
    port: int
    is_first: bool
    devices: int


@dataclass(frozen=True)
class Check:
    number: int
    address: str = ""
    address_is_doubtful: bool = False
    accelerators: tuple[int, ...] = ()
    matmul: bool = False
    peer: CheckPeer | None = None
    is_over: bool = False


Order = (
    Welcome
    | Refusal
    | Wait
    | Prepare
    | Start
    | Halt
    | Outcome
    | BarrierResult
    | Decided
    | Inspect
    | StoreTrouble
    | Recall
    | Notice
    | Copying
    | RestoreOffer
    | DiskOrder
    | ReadLog
    | Announce
    | Deputy
    | Check
)


@dataclass(frozen=True)
class CoordinatorMessage:
    body: Leader | Heartbeat | Order | None

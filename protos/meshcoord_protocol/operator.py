"""The values of operator.proto, which documents their fields."""

from __future__ import annotations

from dataclasses import dataclass, field

from meshcoord_protocol.agent import LogChunk
from meshcoord_protocol.failure import Exits, Verdict
from meshcoord_protocol.job import (
    Accelerator,
    FeatureOff,
    JobSpec,
    Layout,
    Mode,
    Phase,
    Progress,
    Worker,
)
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.snapshots import Restored, SnapshotStatus
from meshcoord_protocol.stalls import NonFinite, Straggler, Stuck
from meshcoord_protocol.text import TextEnum


class HostState(TextEnum):
    ACTIVE = "active"
    SPARE = "spare"
    WAITING = "waiting"
    UNREACHABLE = "unreachable"
    LOST = "lost"
    SET_ASIDE = "set_aside"
    DRAINING = "draining"
    DRAINED = "drained"


class HostStage(TextEnum):
    STARTING = "starting"
    STARTED = "started"
    INITIALIZED = "initialized"
    STALLED = "stalled"
    STOPPING = "stopping"
    STOPPED = "stopped"
    FINISHED = "finished"


@dataclass(frozen=True)
class HostView:
    id: str
    state: HostState
    topology: str
    devices: int
    first_device: int | None
    workers: tuple[Worker, ...]
    accelerators: tuple[Accelerator, ...]
    host_rank: int = 0
    stage: HostStage | None = None
    exits: Exits = field(default_factory=Exits)


@dataclass(frozen=True)
class Steps:
    first: int
    last: int
    last_at: float
    are_inferred: bool = False
    are_irregular: bool = False


@dataclass(frozen=True)
class Totals:
    since: float | None = None
    seconds_lost: float = 0.0
    steps_lost: int = 0
    seconds_repeated: float = 0.0
    steps_are_estimated: bool = False
    steps_are_unknown: bool = False
    is_partial: bool = False


@dataclass(frozen=True)
class Chapter:
    generation: int
    began: float
    planned: float | None = None
    started: float | None = None
    initialized: float | None = None
    ended: float | None = None
    ending: str = ""
    message: str = ""
    stepped: float | None = None
    steps_lost: int | None = None
    verdict: Verdict | None = None
    log: LogChunk | None = None
    mesh: Mesh | None = None
    steps: Steps | None = None
    earlier: Totals | None = None
    job_ended: float | None = None


@dataclass(frozen=True)
class JobStatus:
    job: str
    run_id: str
    phase: Phase
    generation: int
    restarts: int
    spec: JobSpec
    mesh: Mesh
    digest: str
    reason: str
    verdict: Verdict | None
    mode: Mode
    hosts: tuple[HostView, ...] = ()
    progress: Progress | None = None
    step_age: float | None = None
    generations: tuple[Chapter, ...] = ()
    time: float = 0.0
    patience: float | None = None
    backs_off: bool = False
    stuck: Stuck | None = None
    stragglers: tuple[Straggler, ...] = ()
    snapshot: SnapshotStatus | None = None
    restored: Restored | None = None
    earlier_runs: tuple[str, ...] = ()
    began: float | None = None
    ended: float | None = None
    mesh_is_unknown: bool = False
    features_off: tuple[FeatureOff, ...] = ()
    non_finite: NonFinite | None = None


@dataclass(frozen=True)
class RestartRequest:
    job: str
    layout: Layout
    discard_snapshots: bool = False
    now: bool = False


@dataclass(frozen=True)
class LogRequest:
    job: str
    rank: int | None = None
    generation: int | None = None
    offset: int = 0
    follow: bool = False


@dataclass(frozen=True)
class Log:
    run_id: str
    host: str
    chunk: LogChunk


@dataclass(frozen=True)
class Event:
    sequence: int
    time: float
    generation: int
    kind: str
    message: str


@dataclass(frozen=True)
class RunRecord:
    format: int
    began: float
    host: str
    pid: int
    status: JobStatus
    events: tuple[Event, ...]
    verdicts: tuple[Verdict, ...]
    port: int

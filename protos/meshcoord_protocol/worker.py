"""The values of worker.proto, which documents their fields."""

from __future__ import annotations

from dataclasses import dataclass

from meshcoord_protocol.compiled import CompiledFiles, CompileRequest
from meshcoord_protocol.job import (
    Assignment,
    BarrierFailure,
    Decided,
    JobSpec,
    Layout,
    Report,
    Variant,
)
from meshcoord_protocol.snapshots import SnapshotReply, SnapshotRequest
from meshcoord_protocol.version import OURS, Version


@dataclass(frozen=True)
class Hello:
    is_init: bool = False
    version: Version = OURS


@dataclass(frozen=True)
class Signalled:
    pass


@dataclass(frozen=True)
class EnterBarrier:
    name: str
    timeout: float
    payload: bytes = b""
    store_as: str = ""


@dataclass(frozen=True)
class Meet:
    call: str
    gpu: str = ""


@dataclass(frozen=True)
class Delegation:
    ranks: tuple[int, ...]
    gpus: tuple[str, ...]


@dataclass(frozen=True)
class Met:
    error: str = ""
    timed_out: bool = False
    missing: tuple[int, ...] = ()


@dataclass(frozen=True)
class RecallValue:
    name: str
    timeout: float


Request = (
    Hello
    | Report
    | EnterBarrier
    | Layout
    | RecallValue
    | Signalled
    | Meet
    | Met
    | SnapshotRequest
    | CompileRequest
)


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
    spec: JobSpec
    mesh_is_explicit: bool


@dataclass(frozen=True)
class Passed:
    variants: tuple[Variant, ...]


Reply = (
    Done
    | Briefing
    | BarrierFailure
    | Passed
    | Decided
    | Delegation
    | Met
    | SnapshotReply
    | CompiledFiles
)


@dataclass(frozen=True)
class WorkerReply:
    body: Reply | None

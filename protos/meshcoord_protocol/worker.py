"""The values of worker.proto, which documents their fields."""

from __future__ import annotations

from dataclasses import dataclass
from traceback import format_exception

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
from meshcoord_protocol.text import one_line

# Holds "SOCKET:LOCAL_RANK". A variable passes through any wrapper script; a descriptor may not.
AGENT_VARIABLE = "MESHCOORD_AGENT"
_MOST_TRACEBACK, _MOST_CAUSES = 2**17, 100


@dataclass(frozen=True)
class Hello:
    is_init: bool = False


@dataclass(frozen=True)
class GetBoard:
    pass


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


@dataclass(frozen=True)
class Raised:
    detail: str
    exit_code: int = 1
    is_exit: bool = False
    traceback: str = ""
    is_uncaught: bool = False
    is_permanent: bool = False
    is_io: bool = False

    @classmethod
    def of(cls, error: Exception, is_uncaught: bool = False) -> Raised:
        name = type(error).__name__
        told = "".join(format_exception(error)).encode(errors="replace").decode()
        if len(told) > _MOST_TRACEBACK:
            half = _MOST_TRACEBACK // 2
            told = (
                f"{told[:half]}\n  ... {len(told) - 2 * half} characters left out\n{told[-half:]}"
            )
        detail = one_line(f"{name}: {error}" if str(error) else name)
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__) is not None and len(causes) < _MOST_CAUSES:
            causes.append(cause)
        return cls(
            detail,
            traceback=told,
            is_uncaught=is_uncaught,
            is_permanent=any(getattr(each, "_is_permanent", None) is True for each in causes),
            is_io=any(isinstance(each, OSError | EOFError) for each in causes),
        )


@dataclass(frozen=True)
class WentCold:
    module: str
    reason: str
    needs_restart: bool = False


Request = (
    Hello
    | Report
    | EnterBarrier
    | Raised
    | WentCold
    | Layout
    | RecallValue
    | GetBoard
    | Signalled
    | Meet
    | Met
    | SnapshotRequest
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


Reply = Done | Briefing | BarrierFailure | Passed | Decided | Delegation | Met | SnapshotReply


@dataclass(frozen=True)
class WorkerReply:
    body: Reply | None

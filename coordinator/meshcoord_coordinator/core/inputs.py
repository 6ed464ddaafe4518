"""Everything that can happen to a job. `machine.advance` takes one of these at a time."""

from __future__ import annotations

from dataclasses import dataclass

from meshcoord_protocol.agent import AgentUpdate, KnownState
from meshcoord_protocol.job import Host, Layout


@dataclass(frozen=True)
class Attached:
    host: Host


@dataclass(frozen=True)
class Detached:
    host: str
    # For how long it had been silent when we broke the stream. None if it closed that itself.
    silent_for: float | None = None
    is_proxied: bool = False


@dataclass(frozen=True)
class Claimed:
    """An agent knows more of the run than the store does."""

    host: Host
    known: KnownState


@dataclass(frozen=True)
class Received:
    host: str
    update: AgentUpdate


@dataclass(frozen=True)
class StopRequested:
    now: bool = False
    why: str = "an operator stopped it"


@dataclass(frozen=True)
class DrainRequested:
    host: str


@dataclass(frozen=True)
class StacksRequested:
    pass


@dataclass(frozen=True)
class RestartRequested:
    layout: Layout
    discard_snapshots: bool = False


@dataclass(frozen=True)
class Recovered:
    """A coordinator has loaded the job from the store."""

    # Since the generation's workers started.
    seconds_run: float = 0.0


@dataclass(frozen=True)
class Tick:
    pass


OperatorRequest = RestartRequested | DrainRequested | StacksRequested
Input = (
    Attached | Detached | Claimed | Received | StopRequested | OperatorRequest | Recovered | Tick
)

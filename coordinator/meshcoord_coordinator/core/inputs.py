"""Everything that can happen to a job. `machine.advance` takes one of these at a time."""

from __future__ import annotations

from dataclasses import dataclass, field

from meshcoord_protocol.agent import AgentUpdate, KnownState, LaunchHints
from meshcoord_protocol.job import Host, Layout
from meshcoord_protocol.snapshots import Holdings


@dataclass(frozen=True)
class Attached:
    host: Host
    hints: LaunchHints = field(default_factory=LaunchHints)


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
class Clue:
    """Something has happened outside the job that may be why it lacks hosts."""

    # A later clue about the same takes its place. A host's id or IP goes when that host joins.
    about: str
    text: str
    # It is told at once, and not only if the job gives up.
    is_urgent: bool = True


@dataclass(frozen=True)
class Received:
    host: str
    update: AgentUpdate
    # Those that came in one message with a status. They are the earlier of the two.
    holdings: Holdings | None = None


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
    now: bool = False


@dataclass(frozen=True)
class Recovered:
    """A coordinator has loaded the job from the store."""

    # Since the generation's workers started.
    seconds_run: float = 0.0
    # Since the generation began to wait for its start.
    seconds_since_begun: float = 0.0


@dataclass(frozen=True)
class Tick:
    pass


OperatorRequest = RestartRequested | DrainRequested | StacksRequested
Input = (
    Attached
    | Detached
    | Claimed
    | Clue
    | Received
    | StopRequested
    | OperatorRequest
    | Recovered
    | Tick
)

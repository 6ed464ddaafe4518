"""Everything that the core can ask its shell to do. The shell does them in order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from signal import Signals

from meshcoord_protocol.agent import AgentUpdate, Inspect, Prepare, Welcome
from meshcoord_protocol.errors import Error
from meshcoord_protocol.job import Assignment, Outcome
from meshcoord_protocol.snapshots import Copying, RestoreOffer
from meshcoord_protocol.worker import Reply

# For the coordinator.


@dataclass(frozen=True)
class Send:
    """Send this if there is a stream. The core repeats its state on each new one."""

    update: AgentUpdate


@dataclass(frozen=True)
class ForgetRun:
    """Join as a newcomer next time."""


# For this host.


@dataclass(frozen=True)
class Say:
    message: str
    is_routine: bool = False
    # It is about the whole job, and other hosts say it too.
    is_jobs: bool = False


@dataclass(frozen=True)
class ShowProgress:
    """Show a message that, on a terminal, the next one replaces."""

    message: str
    is_worth_a_line: bool = True


@dataclass(frozen=True)
class CheckHealth:
    """Ask the accelerators' driver for faults. A sick one may never give `HealthChecked`."""


@dataclass(frozen=True)
class OpenRendezvous:
    """Take a port for the workers to meet at. Gives `RendezvousOpened` or `RendezvousFailed`."""

    order: Prepare


@dataclass(frozen=True)
class CloseRendezvous:
    """Give up that port, since no generation will use it."""


@dataclass(frozen=True)
class OpenGeneration:
    """Get a keeper, and hand it the rendezvous if one is open. Gives `KeeperReady`."""

    welcome: Welcome
    assignment: Assignment


@dataclass(frozen=True)
class PrepareAsSpare:
    """Use the wait to make the script's imports."""


@dataclass(frozen=True)
class ForSnapshots:
    order: Copying | RestoreOffer


@dataclass(frozen=True)
class HandOver:
    """Have the coordinator told of this host's last snapshot, and perhaps leave that with a peer.

    Gives `HandedOver`, whatever comes of it.
    """

    to_peer: bool = True


@dataclass(frozen=True)
class FinishOnDisk:
    """Do this host's share of writing the last snapshot, if any. Gives `FinishedOnDisk`."""

    ending: Outcome | Error


@dataclass(frozen=True)
class Exit:
    """The last effect. No worker is left that can be killed."""

    ending: Outcome | Error


# For the current generation's processes.


@dataclass(frozen=True)
class StartWorker:
    """Gives `WorkerStarted`, and some day `WorkerExited`."""

    local_rank: int


@dataclass(frozen=True)
class SignalWorker:
    """Signal the process group that this worker leads, once any save is over."""

    local_rank: int
    pid: int
    signum: Signals
    # The most seconds for which a save puts off a script's handler.
    handler_waits: float


@dataclass(frozen=True)
class KillScripts:
    """Kill a worker's Pythons, and not its wrappers. A shell runs its trap once they have gone."""

    local_rank: int


@dataclass(frozen=True)
class ForwardSignal:
    """Signal those of these workers that have a handler."""

    pids: tuple[int, ...]
    signum: Signals


@dataclass(frozen=True)
class Answer:
    number: int
    # None hangs up on a request that makes no sense.
    reply: Reply | None


@dataclass(frozen=True)
class HoldSteps:
    """Keep every worker inside its next call of step()."""


@dataclass(frozen=True)
class ReleaseSteps:
    # The call of step() in which should_stop turns true; 0 for none.
    stop_at: int


@dataclass(frozen=True)
class CollectOutput:
    """Read what a worker last wrote. Gives `OutputCollected`."""

    local_rank: int
    # How it exited, or None if it hasn't.
    status: int | None


@dataclass(frozen=True)
class TakeStacks:
    """Gives `StacksTaken`."""

    order: Inspect
    pids: Mapping[int, int]


@dataclass(frozen=True)
class CloseGeneration:
    """Kill every process that is left. Gives `GenerationClosed`."""


@dataclass(frozen=True)
class WatchLeftovers:
    """Gives `Leftovers` now, and whenever one of those has exited."""


@dataclass(frozen=True)
class DetachGeneration:
    """Leave the workers' remaining processes to outlive us. Gives `GenerationClosed`."""


GenerationEffect = (
    StartWorker
    | SignalWorker
    | KillScripts
    | ForwardSignal
    | Answer
    | HoldSteps
    | ReleaseSteps
    | CollectOutput
    | TakeStacks
    | CloseGeneration
    | WatchLeftovers
    | DetachGeneration
)
Effect = (
    Send
    | ForgetRun
    | Say
    | ShowProgress
    | CheckHealth
    | OpenRendezvous
    | CloseRendezvous
    | OpenGeneration
    | PrepareAsSpare
    | ForSnapshots
    | HandOver
    | FinishOnDisk
    | Exit
    | GenerationEffect
)

"""Everything that can happen to an agent. `AgentCore.advance` takes one of these at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from math import inf
from signal import Signals
from typing import NamedTuple

from meshcoord_protocol.agent import Inspect, Order, Prepare
from meshcoord_protocol.errors import Error
from meshcoord_protocol.failure import Activity, Frame
from meshcoord_protocol.job import Accelerator, FeatureOff
from meshcoord_protocol.stalls import Certainty, SequenceState, Workload
from meshcoord_protocol.worker import WorkerRequest


class StepCounter(NamedTuple):
    """One worker's row of the step memory. Like the time, it is read afresh for every event."""

    calls: int = 0
    step: int = 0
    is_stepping: bool = False
    saw_stop: bool = False
    handles_sigterm: bool = False
    is_leaving: bool = False
    is_exiting: bool = False
    inferred: int = 0
    first_step: int = 0
    is_irregular: bool = False


# From the coordinator.


@dataclass(frozen=True)
class OrderReceived:
    order: Order


@dataclass(frozen=True)
class StreamFailed:
    """The stream to the coordinator has broken, or couldn't be made. It will be tried again."""

    error: Error
    has_token: bool = True
    # The coordinator's machine answered, and nothing listens on its port.
    nobody_listens: bool = False


# From this host.


@dataclass(frozen=True)
class Tick:
    """The core's deadline has come."""


@dataclass(frozen=True)
class EndingSignal:
    signum: Signals


@dataclass(frozen=True)
class SignalForWorkers:
    signum: Signals


@dataclass(frozen=True)
class HealthChecked:
    # None if the driver wouldn't say.
    unhealthy: tuple[Accelerator, ...] | None


@dataclass(frozen=True)
class RendezvousOpened:
    order: Prepare
    port: int
    # We will run a TCPStore on it. Otherwise the port is only reserved for rank 0.
    hosted: bool
    # As in Rendezvous.
    shared_port: int = 0


@dataclass(frozen=True)
class RendezvousFailed:
    order: Prepare
    why: str


class WorkerSample(NamedTuple):
    """What one worker is doing. Without an answer from its monitor, there is only a stack."""

    frames: tuple[Frame, ...]
    activity: Activity
    # Seconds for which it has waited, or else made no step and no operation.
    idle: float = inf
    sequences: tuple[SequenceState, ...] = ()
    certainty: Certainty = Certainty()


@dataclass(frozen=True)
class StacksTaken:
    order: Inspect
    by_local_rank: Mapping[int, WorkerSample]
    saved_in: str = ""


# From the current generation's processes.


@dataclass(frozen=True)
class KeeperReady:
    """Workers can be started now."""


@dataclass(frozen=True)
class WorkerStarted:
    local_rank: int
    pid: int
    # As in Worker.
    log: str = ""


@dataclass(frozen=True)
class WorkerAsked:
    # The `Answer` to it will carry this number.
    number: int
    request: WorkerRequest


@dataclass(frozen=True)
class WorkerHungUp:
    """A worker no longer waits for the answer to this request."""

    number: int


@dataclass(frozen=True)
class Raised:
    """The exception with which a script has failed."""

    # One line: the type and the message.
    detail: str
    exit_code: int = 1
    # It is SystemExit.
    is_exit: bool = False
    # In case the worker is ended before it can print it.
    traceback: str = ""
    # Our hooks have seen it end the script. Otherwise it is only what was left in a file.
    is_uncaught: bool = False
    # As in Failure.
    is_permanent: bool = False
    is_io: bool = False


@dataclass(frozen=True)
class ScriptFailed:
    """A worker's script has ended with an error. Its process may take long to exit, or never."""

    local_rank: int
    raised: Raised
    # Behind a wrapper, any Python may send this. It is the rank's only if it has joined the others.
    pid: int = 0
    has_peers: bool = True


@dataclass(frozen=True)
class FailedScriptExited:
    """That process has gone. If it was a wrapper's child, the wrapper may go on."""

    local_rank: int
    pid: int


@dataclass(frozen=True)
class ScriptReturned:
    """A Python of a worker's is through its script, but not its threads and exit handlers."""

    local_rank: int
    pid: int
    has_peers: bool
    has_trained: bool


@dataclass(frozen=True)
class ScriptExited:
    """A Python of a worker's has gone, with no uncaught exception."""

    local_rank: int
    pid: int


@dataclass(frozen=True)
class LossNotFinite:
    local_rank: int
    step: int


@dataclass(frozen=True)
class ScriptEnded:
    """A Python of a worker's has come to its end with no uncaught exception."""

    local_rank: int
    pid: int


@dataclass(frozen=True)
class TrainingBeganAnew:
    """A worker's script has resumed from nothing."""


@dataclass(frozen=True)
class FeatureWentOff:
    off: FeatureOff
    # The script's steps can no longer be seen.
    hides_steps: bool = False


class Handler(IntEnum):
    """How far a Python process has got with its own handler of SIGTERM, or those of its exit."""

    # It hasn't been called, or the script has come to its end since.
    IDLE = auto()
    RETURNED = auto()
    # Or it has raised, and the script is still unwinding.
    RUNNING = auto()
    # The script has failed, and Python is joining its threads or running its exit handlers.
    CLEANING_UP = auto()


@dataclass(frozen=True)
class HandlerChanged:
    local_rank: int
    # The busiest of the worker's processes.
    handler: Handler


class Saving(Enum):
    """What a worker that we are stopping is still doing, as seen from outside its Python."""

    CHECKPOINT = "checkpoint"
    # A process that has no hooks, such as a shell, has caught our signal.
    TRAP = "trap"


@dataclass(frozen=True)
class SavingChanged:
    local_rank: int
    saving: Saving | None


@dataclass(frozen=True)
class SaveInterrupted:
    """A worker was still saving when its handler could be put off no longer."""

    local_rank: int


@dataclass(frozen=True)
class WorkerStill:
    """A worker's main thread has stopped at one instruction, and none of its operations moves."""

    local_rank: int
    seconds: float
    # It may be waiting for other ranks.
    is_waiting: bool


@dataclass(frozen=True)
class WorkerMoved:
    """The end of a `WorkerStill`."""

    local_rank: int


@dataclass(frozen=True)
class WorkersRested:
    """By local rank: seconds in which it has used no CPU, device, disk or network."""

    seconds: tuple[float, ...]


@dataclass(frozen=True)
class WorkloadChanged:
    local_rank: int
    workload: Workload


@dataclass(frozen=True)
class WorkerExited:
    local_rank: int
    # An exit code, or minus the number of a signal.
    status: int


@dataclass(frozen=True)
class OutputCollected:
    local_rank: int
    # As in the `CollectOutput` that this answers.
    status: int | None
    stdout: bytes = b""
    stderr: bytes = b""
    # What torch's `@record` wrote to the worker's error file.
    recorded: Raised | None = None
    # The kernel has lately killed a process of ours for want of memory.
    saw_oom_kill: bool = False
    # If it was in a collective or a backward pass, under Gloo. The innermost call is first.
    stack: bytes = b""


@dataclass(frozen=True)
class Leftovers:
    """The processes that the finished workers have left running."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class ProcessGroupsEmpty:
    """No process is left in any worker's process group."""


@dataclass(frozen=True)
class GenerationBroke:
    """Something that the workers need has failed, such as the keeper or the TCPStore."""

    why: str


@dataclass(frozen=True)
class HandedOver:
    pass


@dataclass(frozen=True)
class FinishedOnDisk:
    pass


@dataclass(frozen=True)
class GenerationClosed:
    """No process of the generation is left, or none that we still answer for."""


GenerationEvent = (
    KeeperReady
    | WorkerStarted
    | WorkerAsked
    | WorkerHungUp
    | ScriptFailed
    | FailedScriptExited
    | ScriptReturned
    | ScriptExited
    | LossNotFinite
    | ScriptEnded
    | TrainingBeganAnew
    | FeatureWentOff
    | HandlerChanged
    | SavingChanged
    | SaveInterrupted
    | WorkerStill
    | WorkerMoved
    | WorkersRested
    | WorkloadChanged
    | WorkerExited
    | OutputCollected
    | ProcessGroupsEmpty
    | Leftovers
    | GenerationBroke
    | GenerationClosed
    | HandedOver
)
Event = (
    OrderReceived
    | StreamFailed
    | Tick
    | EndingSignal
    | SignalForWorkers
    | HealthChecked
    | FinishedOnDisk
    | RendezvousOpened
    | RendezvousFailed
    | StacksTaken
    | GenerationEvent
)

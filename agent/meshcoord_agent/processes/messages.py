"""Every message between the agent and its template, keepers and standbys.

They are named tuples, which cost a launch less than dataclasses do. One with no fields is falsy,
so test a message with `is None`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class WorkerSettings(NamedTuple):
    """What sets one worker apart from the others on its host."""

    variables: dict[str, str]
    # Empty if it may use them all.
    cpus: list[int]


# From the agent to the template.


class SetUp(NamedTuple):
    """The first message. It is answered with `Loaded`, `Refused` or `Shadowed`."""

    # The user's own, which the template was started without.
    python_path: str | None
    # The file of the module that -m names, if any.
    main: str
    # The variables that differ from worker to worker.
    per_worker: Sequence[str]
    # The files and folders of the libraries that --preload names.
    preloaded: Sequence[str]
    # The GPUs' compute capability, if they have one in common.
    capability: Sequence[int] | None
    # The script's opening may be run ahead, and the template itself may begin it.
    is_warm: bool
    shares: bool
    # Each worker is to be a new Python process.
    runs_cold: bool
    # The soft limit that the user gave. An agent that embeds a coordinator raises its own.
    open_files: int


class ForkKeeper(NamedTuple):
    """A request for a keeper. It carries the channel on which the keeper says `Forked`."""


# From the template to the agent.


class Loaded(NamedTuple):
    # It has got as far as any standby could.
    is_final: bool
    # It has torch's TCPStore.
    has_store: bool


class Shadowed(NamedTuple):
    """A file of the user's has the name of a module that the template needs."""

    file: str


# From the agent to a keeper. Closing the channel is the order to kill everything.


class CheckTemplate(NamedTuple):
    """Notice that a generation is about to start. It is answered with `Checked`."""

    # Whether to look for libraries that have changed on disk.
    files: bool


class StartStore(NamedTuple):
    """A request for the TCPStore's process. It carries the listening socket."""

    address: str
    port: int
    # The script is known to import torch, so the store needn't wait for a first client.
    is_expected: bool


class StartStoreAhead(NamedTuple):
    """A request for a process that will get `StartStore`. It carries what `StartStandby` does."""


class StartWorker(NamedTuple):
    """A request for a worker. The keeper passes it on to that local rank's standby, if any.

    It carries the descriptors for stdout and stderr.
    """

    local_rank: int
    variables: Mapping[str, str]
    cpus: Sequence[int]


class StartStandby(NamedTuple):
    """A request for a standby. It carries both ends of its channel, the standby's first."""

    local_rank: int
    variables: Mapping[str, str]
    cpus: Sequence[int]
    # The variables whose values can't be foreseen.
    unknown: Sequence[str]
    # The places in the opening before which it must pause, and why. "" is where it begins.
    limits: Mapping[str, str]


class DiscardStandby(NamedTuple):
    local_rank: int


class SignalGroup(NamedTuple):
    leader: int
    signum: int


class WatchLeftovers(NamedTuple):
    """It is answered with `Leftovers`, and again whenever a child has exited."""


class Detach(NamedTuple):
    """The order to kill only our own processes. It is answered with `Detached` or `CleanedUp`."""


# From a keeper to the agent.


class Forked(NamedTuple):
    """The first message."""

    pid: int


class Checked(NamedTuple):
    """From a standby too."""

    # Why it is out of date, if it is.
    why: str | None = None
    # Where in the opening a later standby should pause.
    place: str = ""


class WorkerStarted(NamedTuple):
    local_rank: int
    pid: int


class WorkerExited(NamedTuple):
    local_rank: int
    status: int


class StoreExited(NamedTuple):
    pass


class ForkFailed(NamedTuple):
    why: str


class GroupsEmpty(NamedTuple):
    """No process is left in any worker's process group."""


class Leftovers(NamedTuple):
    """The keeper's children, less our own."""

    pids: Sequence[int]


class CleanedUp(NamedTuple):
    """The last message. No process is left below the keeper."""


class Detached(NamedTuple):
    """The last message. These stay the keeper's children until the agent has exited."""

    pids: Sequence[int]


# From the agent to a standby.


class CheckStandby(NamedTuple):
    """Could it be a worker with these settings? It is answered with `Checked`."""

    variables: Mapping[str, str]
    cpus: Sequence[int]


# From a standby to the agent.


class Paused(NamedTuple):
    # Empty if the opening is complete.
    why: str
    # Exit handlers would remove them, but a standby is killed.
    temporary_files: Sequence[str]


class Refused(NamedTuple):
    """The last message of a standby or a template that should have paused at an earlier place."""

    why: str
    place: str


Spawn = StartStore | StartStoreAhead | StartWorker | StartStandby
Message = (
    (SetUp | ForkKeeper)
    | (Loaded | Shadowed)
    | (CheckTemplate | Spawn | DiscardStandby | SignalGroup | WatchLeftovers | Detach)
    | (Forked | Checked | WorkerStarted | WorkerExited | StoreExited | ForkFailed)
    | (GroupsEmpty | Leftovers | CleanedUp | Detached)
    | (CheckStandby | Paused | Refused)
)

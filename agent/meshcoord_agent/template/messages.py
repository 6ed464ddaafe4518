"""Every message between the agent and its template, keepers and standbys.

They are named tuples, which cost a launch less than dataclasses do. One with no fields is falsy,
so test a message with `is None`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshcoord_agent.template.imports.tracing import ImportRequest

# For each preloaded module, more variables under which it must be imported.
Corrections = dict[str, dict[str, str | None]]


# From the agent to the template.


class SetUp(NamedTuple):
    """The first message."""

    variables: Mapping[str, str | None]
    # More names of variables that differ from worker to worker.
    per_worker: Sequence[str]
    # Each worker is to be a new Python process.
    runs_cold: bool
    # The soft limit that the user gave. An agent that embeds a coordinator raises its own.
    open_files: int


class Load(NamedTuple):
    """Make these imports. The last `Load` is answered with `Loaded`, or with why it can't be."""

    preloads: Sequence[ImportRequest]
    # Imports to try afterwards in a child, which may end once it has loaded `rehearse_until`.
    rehearse: Sequence[ImportRequest]
    rehearse_until: Sequence[str]
    is_last: bool


class ForkKeeper(NamedTuple):
    """A request for a keeper. It carries the channel on which the keeper says `Forked`."""


# From the template to the agent.


class Loaded(NamedTuple):
    pass


class CantPreload(NamedTuple):
    module: str
    why: str


class NeedsCorrections(NamedTuple):
    corrections: Corrections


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


class StartWorker(NamedTuple):
    """A request for a worker. The keeper passes it on to that local rank's standby, if any.

    It carries `streams` descriptors for stdout and stderr, and then perhaps an import log.
    """

    local_rank: int
    variables: Mapping[str, str]
    cpus: Sequence[int]
    streams: int


class StartStandby(NamedTuple):
    """A request for a standby. It carries both ends of its channel, the standby's first."""

    local_rank: int
    variables: Mapping[str, str]
    cpus: Sequence[int]
    # When the workers that are running started, by the wall clock.
    job_began: float


class DiscardStandby(NamedTuple):
    local_rank: int


class SignalGroup(NamedTuple):
    leader: int
    signum: int


class Detach(NamedTuple):
    """The order to kill only our own processes. It is answered with `Detached` or `CleanedUp`."""


# From a keeper to the agent.


class Forked(NamedTuple):
    """The first message of a keeper or a standby."""

    pid: int


class Checked(NamedTuple):
    why_stale: str | None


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


class CleanedUp(NamedTuple):
    """The last message. No process is left below the keeper."""


class Detached(NamedTuple):
    """The last message. These stay the keeper's children until the agent has exited."""

    pids: Sequence[int]


# From the agent to a standby.


class ImportAhead(NamedTuple):
    """A request for one import. It is answered with `Imported` or `Refused`."""

    request: ImportRequest


class Rest(NamedTuple):
    """There is nothing more to import for now."""


class CheckStandby(NamedTuple):
    """Could it be a worker with these variables? It is answered with `Checked`."""

    variables: Mapping[str, str]


# From a standby to the agent.


class Imported(NamedTuple):
    temporary_files: Sequence[str]


class Refused(NamedTuple):
    """The last message of a standby that can't make an import as the script would."""

    why: str
    opened_accelerator: bool = False
    # The variables that the import had set by then.
    writes: Sequence[str] = ()
    temporary_files: Sequence[str] = ()


Spawn = StartStore | StartWorker | StartStandby
Message = (
    (SetUp | Load | ForkKeeper)
    | (Loaded | CantPreload | NeedsCorrections)
    | (CheckTemplate | Spawn | DiscardStandby | SignalGroup | Detach)
    | (Forked | Checked | WorkerStarted | WorkerExited | StoreExited | ForkFailed)
    | (GroupsEmpty | CleanedUp | Detached)
    | (ImportAhead | Rest | CheckStandby)
    | (Imported | Refused)
)

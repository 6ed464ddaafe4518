"""The values of failure.proto, which documents their fields."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

from meshcoord_protocol.snapshots import Restored
from meshcoord_protocol.text import TextEnum, count, folded, named_ranks

_MOST_RANKS = 1024
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3|^<")


class FailureKind(TextEnum):
    EXCEPTION = "exception"
    EXIT = "exit"
    SIGNAL = "signal"
    HOST_LOST = "host_lost"
    INIT = "init"
    OOM = "oom"
    HANG = "hang"


@dataclass(frozen=True)
class Failure:
    generation: int
    kind: FailureKind
    host: str
    rank: int | None
    detail: str
    exit_code: int
    lost_peer: bool = False
    output: tuple[str, ...] = ()
    preempted: bool = False
    cut_short: bool = False
    hardware: bool = False
    is_permanent: bool = False
    is_io: bool = False
    timed_out: bool = False
    peers_confirm: bool = False
    is_mismatch: bool = False
    far_end: str = ""

    @property
    def is_hosts_hardware(self) -> bool:
        return self.hardware and not self.lost_peer

    def __str__(self) -> str:
        who = f"host {self.host}" if self.rank is None else f"rank {self.rank} on host {self.host}"
        verb = "left:" if self.preempted else _VERBS[self.kind]
        return f"{who} {verb} {self.detail}"


_VERBS = {
    FailureKind.EXCEPTION: "raised",
    FailureKind.EXIT: "exited with",
    FailureKind.SIGNAL: "was killed by",
    FailureKind.HOST_LOST: "was lost:",
    FailureKind.INIT: "could not run its workers:",
    FailureKind.OOM: "ran out of memory:",
    FailureKind.HANG: "hung:",
}


@dataclass(frozen=True)
class Exits:
    clean: tuple[int, ...] = ()
    victims: tuple[int, ...] = ()
    failed: tuple[int, ...] = ()
    cut_short: tuple[int, ...] = ()
    places: tuple[Stack, ...] = ()


@dataclass(frozen=True)
class Ranks:
    count: int = 0
    first: tuple[int, ...] = ()

    @classmethod
    def of(cls, ranks: Collection[int]) -> Ranks:
        return cls(len(ranks), tuple(sorted(ranks)[:_MOST_RANKS]))

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        named = named_ranks(self.first)
        return named if self.count == len(self.first) else f"{self.count} ranks, such as {named}"


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    source: str = ""


def is_library_file(file: str) -> bool:
    """Whether it is part of Python or of an installed package, and so not the user's own."""
    return bool(_LIBRARY.search(file))


class Activity(TextEnum):
    DEBUGGED = "debugged"
    FROZEN = "frozen"
    UNKNOWN = "unknown"
    BUSY = "busy"
    BLOCKED = "blocked"
    WAITING = "waiting"
    EXITED = "exited"
    EXITING = "exiting"


@dataclass(frozen=True)
class Stack:
    ranks: tuple[int, ...]
    frames: tuple[Frame, ...]
    activity: Activity
    steps: int = 0
    overlaps: bool = False


@dataclass(frozen=True)
class Coordinate:
    axis: str
    position: int


@dataclass(frozen=True)
class Timings:
    detecting: float | None = None
    stopping: float | None = None
    waiting: float | None = None
    starting: float | None = None
    initializing: float | None = None
    backing_off: float | None = None


@dataclass(frozen=True)
class Departure:
    host: str
    ranks: Ranks
    successors: tuple[str, ...] = ()
    next_world_size: int = 0

    def __str__(self) -> str:
        had = f"{self.host} had {self.ranks}"
        if self.successors:
            return f"{had}, now on {folded(self.successors)}"
        if self.next_world_size:
            return f"{had}; the job goes on with {count(self.next_world_size, 'rank')}"
        return had


@dataclass(frozen=True)
class Verdict:
    cause: Failure
    coords: tuple[Coordinate, ...] = ()
    suspects: Ranks = Ranks()
    victims: Ranks = Ranks()
    also_failed: Ranks = Ranks()
    stopped: Ranks = Ranks()
    stacks: tuple[Stack, ...] = ()
    timings: Timings = Timings()
    dumps: str = ""
    restored: Restored | None = None
    log: str = ""
    departures: tuple[Departure, ...] = ()
    departed: int = 0
    cut_short: Ranks = Ranks()

    def __str__(self) -> str:
        if not self.suspects or self.cause.is_mismatch:
            return str(self.cause)
        if self.cause.kind is FailureKind.HANG:
            return f"the workers hung: {self.cause.detail}"
        return f"workers lost contact with each other; first, {self.cause}"

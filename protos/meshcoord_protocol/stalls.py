"""The values of stalls.proto, which documents their fields."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

# A stall is reported after this long, or this many steps' time if that is longer. Both leave a
# margin to the 30 s and ten steps that the manual promises.
REPORT_SECONDS, REPORT_STEPS = 24.0, 8


@dataclass(frozen=True)
class RankRange:
    first: int
    count: int
    stride: int

    @property
    def ranks(self) -> range:
        return range(self.first, self.first + self.count * self.stride, self.stride or 1)

    @classmethod
    def covering(cls, ranks: Iterable[int]) -> tuple[RankRange, ...]:
        """These ranks in few ranges. A group along a mesh's axis takes one."""
        runs: list[list[int]] = []
        for rank in sorted(ranks):
            run = runs[-1] if runs else []
            if len(run) == 1 or (run and rank - run[-1] == run[1] - run[0]):
                run.append(rank)
            else:
                runs.append([rank])
        return tuple(cls(run[0], len(run), run[1] - run[0] if run[1:] else 1) for run in runs)


@dataclass(frozen=True)
class Operation:
    number: int
    name: str
    size: str = ""
    is_queued: bool = False
    has_started: bool = False


@dataclass(frozen=True)
class SequenceState:
    ranks: tuple[int, ...]
    key: str
    members: tuple[RankRange, ...]
    group: str
    issued: int
    unfinished: Operation | None = None


@dataclass(frozen=True)
class Certainty:
    is_quiet: bool = False
    is_held: bool = False
    is_blocked: bool = False


@dataclass(frozen=True)
class Workload:
    ranks: tuple[int, ...]
    step: float
    own: float
    own_quartile: float
    loading: float = 0.0
    backward: float = 0.0
    waits: int = 0
    partners: tuple[int, ...] = ()
    mean_step: float = 0.0
    mean_own: float = 0.0
    mean_loading: float = 0.0


@dataclass(frozen=True)
class Workloads:
    generation: int
    workloads: tuple[Workload, ...]


@dataclass(frozen=True)
class Stuck:
    seconds: float
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    operation: str
    group: str
    message: str
    waiters: tuple[RankRange, ...] = ()


@dataclass(frozen=True)
class NonFinite:
    step: int
    ranks: tuple[int, ...]
    hosts: tuple[str, ...] = ()
    message: str = ""


@dataclass(frozen=True)
class Straggler:
    rank: int
    host: str
    ratio: float
    message: str

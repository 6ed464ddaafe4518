"""The values of storage.proto, which documents their fields."""

from __future__ import annotations

import hashlib
import json
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from itertools import accumulate

from meshcoord_protocol.agent import Urgency
from meshcoord_protocol.failure import Failure, Verdict
from meshcoord_protocol.job import (
    JobSpec,
    Layout,
    Mode,
    Outcome,
    Phase,
    Rendezvous,
    Submission,
    ranks_of_host,
)
from meshcoord_protocol.mesh import INFERRED, Mesh
from meshcoord_protocol.snapshots import Restored, SnapshotId
from meshcoord_protocol.stalls import NonFinite


@dataclass(frozen=True)
class Slot:
    host: str
    devices: int
    topology: str = ""
    domain: str = ""


@dataclass(frozen=True)
class Plan:
    mesh: Mesh
    mode: Mode
    slots: tuple[Slot, ...]

    @cached_property
    def host_ranks(self) -> dict[str, int]:
        return {slot.host: host_rank for host_rank, slot in enumerate(self.slots)}

    @cached_property
    def first_devices(self) -> list[int]:
        """The mesh position of each host's first device, by host rank."""
        return list(accumulate((slot.devices for slot in self.slots[:-1]), initial=0))

    def ranks_of(self, host: str) -> range:
        index = self.host_ranks[host]
        return ranks_of_host(self.mode, index, self.first_devices[index], self.slots[index].devices)

    def host_of(self, rank: int) -> str:
        index = rank if self.mode is Mode.SPMD else bisect_right(self.first_devices, rank) - 1
        return self.slots[index].host

    @property
    def world_size(self) -> int:
        return len(self.slots) if self.mode is Mode.SPMD else self.mesh.size

    @cached_property
    def digest(self) -> str:
        # Not the protobuf bytes, which are free to differ between library versions.
        content = [str(self.mesh), str(self.mode), [(s.host, s.devices) for s in self.slots]]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()


class Ending(Enum):
    FAILURE = auto()
    RESTART = auto()
    SIGTERM = auto()
    STOP = auto()


@dataclass(frozen=True)
class EndingFlags:
    planned: bool = False
    signalled: bool = False


@dataclass(frozen=True)
class Record:
    job: str
    run_id: str
    serial: int
    spec: JobSpec
    phase: Phase = Phase.WAITING
    generation: int = 0
    restarts: int = 0
    rendezvous: Rendezvous | None = None
    halt: Urgency | None = None
    ending: Ending | None = None
    stop_reason: str = ""
    verdict: Verdict | None = None
    retired: tuple[str, ...] = ()
    outcome: Outcome | None = None
    layout: Layout = field(default_factory=Layout)
    stop_at: int | None = None
    drained: tuple[str, ...] = ()
    blamed: tuple[str, ...] = ()
    makes_steps: bool = False
    strict: bool = False
    highest_step: int | None = None
    free_restarts_in_a_row: int = 0
    failures_in_a_row: int = 0
    failure_ages: tuple[float, ...] = ()
    launches: tuple[str, ...] = ()
    grew_from: int = 0
    restored: Restored | None = None
    failed_after: tuple[SnapshotId, ...] = ()
    snapshots_from: int = 0
    failed_generation: int = 0
    outside_failures: int = 0
    furthest_snapshot: int = 0
    stalls_ended: tuple[str, ...] = ()
    backoff: float = 0.0
    submission: Submission | None = None
    non_finite: NonFinite | None = None
    drained_hosts: tuple[str, ...] = ()

    @property
    def is_stopping(self) -> bool:
        return self.ending is Ending.STOP

    @property
    def cause(self) -> Failure | None:
        """The cause of this generation's failure, if it has had one."""
        current = self.verdict and self.verdict.cause.generation == self.generation
        return self.verdict.cause if self.verdict and current else None

    @cached_property
    def wanted(self) -> JobSpec:
        """The spec, as planned restarts have changed it."""
        mode, mesh = self.layout.mode or self.spec.mode, self.layout.mesh or self.spec.mesh
        if self.spec.is_elastic and INFERRED not in mesh.shape:
            # It must go on growing and shrinking: along the same axis, or else the outermost.
            elastic = [a.name for a in self.spec.mesh.axes if a.size == INFERRED]
            mesh = mesh.with_inferred(next((n for n in elastic if n in mesh.names), mesh.names[0]))
        return replace(self.spec, mode=mode, mesh=mesh)

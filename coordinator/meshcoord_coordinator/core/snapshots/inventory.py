"""What hosts have said of their snapshots. Agents resend it, so none of it is stored."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Outcome
from meshcoord_protocol.snapshots import (
    Copying,
    DiskOrder,
    HeldPart,
    Holdings,
    OnDisk,
    PartId,
    SnapshotId,
)


@dataclass
class Whereabouts:
    """Who holds the parts of one snapshot."""

    hosts: int
    # Both by host rank.
    holders: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    sizes: dict[int, int] = field(default_factory=dict)

    @property
    def is_whole(self) -> bool:
        return len(self.holders) == self.hosts


@dataclass
class RestoreRound:
    """One call of restore(), on every host of a generation."""

    generation: int
    restores: int
    # The hosts that have yet to make the call, and those that have yet to tell its result.
    unasked: set[str]
    unreported: set[str]
    # Once all have made it: the snapshots that may be restored, the newest first, or why none may.
    offered: dict[PartId, Whereabouts] | None = None
    reason: str = ""


@dataclass
class Inventory:
    # Empty in a job that has never called snapshot() or restore().
    holdings: dict[str, Holdings] = field(default_factory=dict)
    # Some host has held a part. No port is opened before that.
    has_snapshots: bool = False
    # Each stream's latest order.
    told: dict[str, Copying] = field(default_factory=dict)
    # Orders are worked out for all hosts at once: when that was last done, and when it is due.
    reviewed_at: float = -inf
    review_at: float | None = None
    # Hosts have been told to keep the parts that they had.
    is_retaining: bool = False
    # The parts of the record on which they depend, as last seen.
    basis: object = None
    # The latest generation in which we have looked for hosts that take no snapshots.
    checked_generation: int = -1
    round: RestoreRound | None = None

    def forget(self, host: str) -> None:
        self.holdings.pop(host, None)
        self.told.pop(host, None)


@dataclass
class DiskRound:
    """One try at writing one snapshot to disk."""

    # As each writer gets it, but for its parts.
    order: DiskOrder
    leader: str
    # The writers that have yet to do their share.
    unfinished: set[str]
    # Hosts are leaving, or the job is ending, so no later one takes its place.
    is_last: bool = False


@dataclass
class Disk:
    """What is in the folder of --snapshot-dir, and what is on its way there."""

    # The newest first.
    snapshots: tuple[OnDisk, ...] = ()
    round: DiskRound | None = None
    latest_round: int = 0
    # The first host's latest wish that has had its round.
    asked: object = None
    # The newest snapshot is to be written, once no worker is left to take another.
    is_owed: bool = False
    tries: int = 0
    # The one that could not be written then.
    given_up: SnapshotId | None = None
    # Hosts that have left the job, and stay until their parts are written.
    leavers: dict[str, Holdings] = field(default_factory=dict)
    # How the job will end, when the last round has.
    outcome: Outcome | None = None
    # The latest discard that hosts have been told of.
    snapshots_from: int = 0
    # What users were last told, of trouble and of success.
    warning: str = ""
    announced: OnDisk | None = None


def parts_of(holdings: Holdings) -> tuple[HeldPart, ...]:
    """They are decoded only now, since few are ever needed. None if one is invalid."""
    with contextlib.suppress(UsageError):
        return tuple(holdings.parts)
    return ()


def whereabouts(holdings: Mapping[str, Holdings]) -> dict[SnapshotId, Whereabouts]:
    """Of every snapshot of which any part is held, the newest first."""
    found: dict[SnapshotId, Whereabouts] = {}
    for host, held in holdings.items():
        for part in parts_of(held):
            where = found.setdefault(part.id.snapshot, Whereabouts(part.id.hosts))
            if part.id.hosts == where.hosts:
                where.holders[part.id.host_rank].append(host)
                where.sizes[part.id.host_rank] = part.bytes
    return {snapshot: found[snapshot] for snapshot in sorted(found, reverse=True)}

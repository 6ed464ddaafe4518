"""Which snapshot the hosts copy, and when they can do without the one before.

A job outlives a host only if all hosts keep one snapshot of which every part has a copy. So they
copy one target at a time, and keep the settled snapshot until every host has finished with that.
Then each proposes its newest, and the highest proposal wins. No copy is ever too slow for this.

Hosts tell only their neighbours in a tree, so it needs no coordinator and suits any number of them.
"""

from __future__ import annotations

from collections.abc import Collection
from math import inf
from typing import Generic

from meshcoord_agent.core.snapshots.ledger import Ledger
from meshcoord_agent.core.snapshots.parts import Origin, attempt_of
from meshcoord_agent.core.snapshots.retention import P
from meshcoord_agent.core.snapshots.taking import Taking
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.snapshots import (
    PartId,
    Peer,
    SnapshotId,
    SnapshotStatus,
    Standing,
    Target,
    neighbours_of,
)

# The others go on without a peer or a neighbour that has been out of reach for this long.
TROUBLE_SECONDS = 15.0
_LEAST_PAUSE_SECONDS = 0.5


class Protection(Generic[P]):
    def __init__(self, ledger: Ledger[P]) -> None:
        self.peers: Collection[Peer] = ()
        # Those of them for which no target waits.
        self.failing: set[Peer] = set()
        # For our neighbours. None until the first generation.
        self.standing: Standing | None = None
        # When `review` is next due, if nothing else happens.
        self.deadline = inf
        self._ledger = ledger
        # By host rank: its latest, which may be ahead of our attempt, and when that came.
        self._heard: dict[int, tuple[Standing, float]] = {}
        self._is_running = self._all_took_part = False
        self._to_copy: Collection[PartId] = ()

    def begin_attempt(self, assignment: Assignment, taking: Taking[P]) -> None:
        self._rank, self._taking = assignment.host_rank, taking
        self._neighbours = neighbours_of(assignment.host_rank, assignment.hosts)
        self._is_running, self._to_copy = True, ()
        self._waiting_since = inf
        # How far ahead to aim when news of a target has come too late for it.
        self._lead = 1
        self._went_back_to: P | None = None
        self._aim(Target(0, 1))

    def on_restored(self, snapshot: SnapshotId | None, to_copy: Collection[PartId]) -> None:
        """It is the first target. `to_copy` are the parts that no other host has."""
        ledger, self._to_copy = self._ledger, to_copy
        if not snapshot or (ledger.settled and ledger.settled > snapshot):
            ledger.settled = None
        if snapshot:
            ledger.broken.discard(snapshot)
            self._aim(max(self._target, Target(0, snapshot.number)))
            for part in self._parts_of(snapshot):
                part.copied_to.clear()

    def on_workers_ended(self) -> None:
        """Until the next restore, nothing takes the settled snapshot's place."""
        self._is_running = False

    def hear(self, standing: Standing, now: float) -> None:
        earlier, _ = self._heard.get(standing.host_rank, (standing, now))
        if (earlier.generation, earlier.restores) <= (standing.generation, standing.restores):
            self._heard[standing.host_rank] = standing, now

    def review(self, now: float) -> None:
        """Call it after every change."""
        self.deadline = inf
        if not self._is_running:
            return
        heard = {
            rank: standing
            for rank, (standing, _) in self._heard.items()
            if rank in self._neighbours
            and (standing.generation, standing.restores) == self._ledger.attempt
        }
        self._follow(heard.values())
        while True:
            self._give_up_target_if_lost(now)
            awaited = self._awaited(heard, now)
            if awaited or not (snapshot := self._target_snapshot()):
                break
            self._settle(snapshot)
        settled = self._ledger.settled if self._has_settled else None
        self.standing = Standing(*self._ledger.attempt, self._rank, settled, self._target, awaited)

    # For those who copy.

    def next_to_copy(self, peer: Peer) -> P | None:
        due = (self._target_snapshot(), self._ledger.settled if self._has_settled else None)
        parts = (part for snapshot in due if snapshot for part in self._parts_of(snapshot))
        return next((part for part in parts if peer not in part.copied_to), None)

    def on_accepted(self, peer: Peer, part: P) -> None:
        """The peer has made room for this part, in place of all but the settled one."""
        self.failing.discard(peer)
        for other in self._ledger.parts.values():
            if other.id.snapshot not in (part.id.snapshot, self._ledger.settled):
                other.copied_to.discard(peer)

    def status(self) -> SnapshotStatus | None:
        """Our newest part, or the one before if only that has had the time to be copied."""
        if not (parts := self._ledger.taken()):
            return None
        newest = parts[-1].id.snapshot.number
        recent = (part for part in reversed(parts) if part.id.snapshot.number >= newest - 1)
        shown, safe = max(recent, key=self._copies), self._safe_snapshot()
        # A sender doesn't hear that its copy has been given up, so the one that held it tells.
        copies = 0 if shown.id.snapshot in self._ledger.broken else self._copies(shown)
        return SnapshotStatus(
            shown.id.snapshot.step, shown.size, copies, safe.step if safe else None
        )

    def _safe_snapshot(self) -> SnapshotId | None:
        """The one that would outlive any host, as far as that is up to this one."""
        ledger = self._ledger
        if not ledger.settled or ledger.settled in ledger.broken or not self._all_took_part:
            return None
        parts = self._parts_of(ledger.settled)
        is_held = bool(parts) or ledger.settled == ledger.restored
        return ledger.settled if is_held and all(map(self._copies, parts)) else None

    def _copies(self, part: P) -> int:
        return len(part.copied_to.intersection(self.peers))

    def _parts_of(self, snapshot: SnapshotId) -> list[P]:
        """Those that it is for this host to copy."""
        parts = [part for part in self._ledger.parts.values() if part.id.snapshot == snapshot]
        if snapshot == self._ledger.restored:
            return [part for part in parts if part.id in self._to_copy and part.is_whole]
        return [part for part in parts if part.origin is Origin.OWN and part.is_written]

    # Choosing the target.

    @property
    def _has_settled(self) -> bool:
        """In this attempt."""
        ledger, settled = self._ledger, self._ledger.settled
        return bool(
            settled and (attempt_of(settled) == ledger.attempt or settled == ledger.restored)
        )

    def _aim(self, target: Target) -> None:
        self._target, self._ledger.target = target, target.number

    def _target_part(self) -> P | None:
        begun = self._ledger.begun()
        return next((part for part in begun if self._ledger.is_target(part.id.snapshot)), None)

    def _target_snapshot(self) -> SnapshotId | None:
        """None until all its bytes are here."""
        if (restored := self._ledger.restored) and self._ledger.is_target(restored):
            return restored
        part = self._target_part()
        return part.id.snapshot if part and part.is_written else None

    def _follow(self, heard: Collection[Standing]) -> None:
        ours = self._ledger.settled
        if (settled := max(filter(None, (s.settled for s in heard)), default=None)) and (
            not ours or settled > ours
        ):
            self._settle(settled)
        if (target := max((each.target for each in heard), default=self._target)) > self._target:
            self._aim(target)
            if self._is_target_lost():
                self._lead *= 2

    def _settle(self, snapshot: SnapshotId) -> None:
        ledger = self._ledger
        ledger.settled, self._lead = snapshot, max(1, self._lead // 2)
        ledger.broken = {each for each in ledger.broken if each >= snapshot}
        numbers = [part.id.snapshot.number for part in ledger.begun()]
        newest = max([snapshot.number + 1, *numbers])
        self._aim(max(self._target, Target(self._target.epoch, newest)))

    def _is_target_lost(self) -> bool:
        number, restored = self._target.number, self._ledger.restored
        if part := self._target_part():
            return self._taking.is_abandoned(part)
        return number <= self._taking.reached and not (restored and number == restored.number)

    def _give_up_target_if_lost(self, now: float) -> None:
        """Or if the script has paused short of it, and has left a snapshot that has no copy."""
        if self._is_target_lost():
            self._aim(Target(self._target.epoch, self._taking.reached + self._lead))
        ledger = self._ledger
        newest = next(reversed(ledger.taken()), None)
        if not newest or newest is self._went_back_to or self._target_part():
            return
        first = ledger.settled.number if ledger.settled and self._has_settled else 0
        if first < (number := newest.id.snapshot.number) < self._target.number:
            due_at = newest.written_at + _LEAST_PAUSE_SECONDS + 2 * self._taking.interval
            if now < due_at:
                self.deadline = due_at
            else:
                self._went_back_to = newest
                self._aim(Target(self._target.epoch + 1, number))

    # Finishing with it.

    def _awaited(self, heard: dict[int, Standing], now: float) -> tuple[int, ...]:
        awaited, self._all_took_part = [], True
        if self._has_copied_target():
            self._waiting_since = min(self._waiting_since, now)
        else:
            awaited.append(self._rank)
        for rank in self._neighbours:
            _, heard_at = self._heard.get(rank, (None, -inf))
            give_up_at = max(heard_at, self._waiting_since) + TROUBLE_SECONDS
            its = heard.get(rank)
            if now >= give_up_at:
                self._all_took_part = False
            elif not (its and its.target == self._target and set(its.awaited) <= {self._rank}):
                awaited.append(rank)
                self.deadline = min(self.deadline, give_up_at)
        return tuple(awaited)

    def _has_copied_target(self) -> bool:
        if not (snapshot := self._target_snapshot()):
            return False
        peers = set(self.peers) - self.failing
        return all(part.is_whole and part.copied_to >= peers for part in self._parts_of(snapshot))

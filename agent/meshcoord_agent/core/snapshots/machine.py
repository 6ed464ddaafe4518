"""One host's snapshots over a run: its attempts, its calls of restore(), and what it reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Generic

from meshcoord_agent.core.events import StepCounter
from meshcoord_agent.core.snapshots.ledger import Ledger
from meshcoord_agent.core.snapshots.parts import attempt_of
from meshcoord_agent.core.snapshots.protection import Protection
from meshcoord_agent.core.snapshots.retention import P
from meshcoord_agent.core.snapshots.taking import Taking
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.snapshots import (
    Copying,
    Flaw,
    HeldPart,
    Holdings,
    PartId,
    RestoreOffer,
    RestoreResult,
    Skip,
    SnapshotId,
)
from meshcoord_protocol.text import one_line

_MOST_SOURCES = 16
# Snapshots that can wait are left out for one copy's sake for at most this long.
_LONGEST_GAP_SECONDS = 30.0


@dataclass
class RestoreCall:
    offer: RestoreOffer | None = None
    wants_all_parts: bool = False
    result: RestoreResult | None = None

    @property
    def wants_offer(self) -> bool:
        return not self.offer or (self.wants_all_parts and not self.offer.has_all_parts)


class SnapshotCore(Generic[P]):
    # Both from the first generation on.
    assignment: Assignment
    taking: Taking[P]

    def __init__(self, ledger: Ledger[P], warn: Callable[[str], None]) -> None:
        self.ledger = ledger
        self.protection = Protection(ledger)
        self.order: Copying | None = None
        # The one that began this attempt, if any did.
        self.call: RestoreCall | None = None
        self.has_started = False
        # The workers are being stopped, so their next snapshot may be their last.
        self.is_halting = False
        self._warn = warn
        self._calls = Counter[int]()
        self._flaw: Flaw | None = None
        # The copy for which snapshots were last left out, and since when.
        self._gap: tuple[object, float] = None, 0.0
        # The step that the workers had reached when they last ended, if that is known.
        self._reached: int | None = None

    def on_generation_opened(self, assignment: Assignment) -> None:
        self.assignment, self.has_started = assignment, True
        self.call, self._calls, self.is_halting = None, Counter(), False
        self._begin_attempt(0)
        self._review_copies()

    def on_generation_closed(self, counters: Sequence[StepCounter]) -> None:
        self.protection.on_workers_ended()
        restored = self.ledger.restored
        first = restored.step if restored else 0
        # Given no number, step() counts its calls.
        named = [c.step + (first if c.step == c.calls else 0) for c in counters if c.calls]
        taken = list(self.taking.last_steps)
        if named or (len(taken) > 1 and taken[1] == taken[0] + 1):
            self._reached = max(named + taken[-1:])
        elif taken:
            self._reached = None
        elif restored and self._reached is not None:
            self._reached = first

    def on_order(self, order: Copying | RestoreOffer) -> None:
        if isinstance(order, Copying):
            self.order, self.protection.peers = order, order.peers
            self._review_retention()
            self._review_copies()
            return
        is_ours = (order.generation, order.restores) == self.ledger.attempt
        if is_ours and self.call and self.call.wants_offer:
            self.call.offer = order

    # Taking snapshots.

    def leaves_out(self, key: PartId, can_wait: bool, is_short: bool, now: float) -> bool:
        """Whether to do without a new part, since the copy that is under way needs the memory."""
        ledger = self.ledger
        if not ledger.needs_all_slots or self.is_halting or ledger.is_for_disk(key):
            return False
        if is_short:
            return all(map(ledger.is_needed, ledger.own_by_worth()))
        if self._gap[0] != (copy := (ledger.attempt, ledger.settled)):
            self._gap = copy, now
        return can_wait and ledger.is_tight and now < self._gap[1] + _LONGEST_GAP_SECONDS

    def on_skip(self, local_rank: int, skip: Skip) -> bool:
        """Returns whether it is the first since a snapshot was whole."""
        key, _ = self.taking.enter(local_rank, skip.step, skip.turn)
        if self._flaw and attempt_of(self._flaw.snapshot) == self.ledger.attempt:
            return False
        rank = self.assignment.ranks[local_rank]
        self._flaw = Flaw(key.snapshot, one_line(f"on rank {rank}, {skip.reason}"))
        self._warn(
            f"skipping snapshots, since {skip.reason}: the first was step {skip.step}, on rank "
            f"{rank}. Training goes on, and a restart goes back to the last snapshot before that."
        )
        self._review_retention()
        return True

    def on_checksummed(self, part: P) -> None:
        part.is_whole = len(part.blocks) == part.ranks and not part.is_dropped
        if part.is_whole and self._flaw and part.id.snapshot > self._flaw.snapshot:
            self._flaw = None
        self._review_retention()

    def may_come(self, snapshot: SnapshotId) -> bool:
        """Whether the workers have yet to take this one, or may still be writing it."""
        if not self.has_started or attempt_of(snapshot) != self.ledger.attempt:
            return False
        return all(part.id.snapshot.number <= snapshot.number for part in self.ledger.taken())

    def _review_copies(self) -> None:
        """Each host of a plan holds as many copies as it sends."""
        has_others = self.has_started and self.assignment.hosts > 1
        self.ledger.gets_copies = has_others and bool(not self.order or self.order.peers)

    def _review_retention(self) -> None:
        """Between two attempts nothing is released, since a late copy could take its place."""
        if self._flaw or (self.order and self.order.retain):
            self.ledger.retain()
        elif not self.has_started or self.taking.begun or (self.call and self.call.result):
            self.ledger.release()

    # Restoring.

    def on_restore(self, local_rank: int) -> bool:
        """Take a rank's call of restore(). The first begins an attempt, and gets True."""
        self._calls[local_rank] += 1
        is_first = self._calls[local_rank] > self.ledger.attempt[1]
        if is_first:
            self.call = RestoreCall()
            self._begin_attempt(self._calls[local_rank])
        return is_first

    def on_result(self, result: RestoreResult, sources: Collection[str]) -> None:
        """`sources` are the hosts from which this one has fetched any of it."""
        if self.call and not self.call.result:
            named = tuple(sorted(sources)[:_MOST_SOURCES])
            self.call.result = replace(result, sources=named, reached=self._reached)
            self.ledger.restored, self._flaw = result.snapshot, None
            self.ledger.release()
            to_copy = self.call.offer.to_copy if self.call.offer else ()
            self.protection.on_restored(result.snapshot, to_copy)

    def holdings(self) -> Holdings:
        """Without what only the host's connections to others can tell."""
        call, begun = self.call, self.taking.begun if self.has_started else 0
        generation, restores = self.ledger.attempt
        return Holdings(
            generation,
            parts=tuple(HeldPart(part.id, part.size) for part in self.ledger.whole()),
            latest=self.protection.status(),
            restores=restores,
            wants_offer=bool(call and call.wants_offer),
            wants_all_parts=bool(call and call.wants_all_parts),
            result=call.result if call else None,
            is_taking=begun > 0,
            begun=begun,
            flaw=self._flaw,
        )

    def _begin_attempt(self, restores: int) -> None:
        self.ledger.attempt, self.ledger.restored = (self.assignment.generation, restores), None
        self.taking = Taking(self.ledger, self.assignment, self._warn)
        self.protection.begin_attempt(self.assignment, self.taking)

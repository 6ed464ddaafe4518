"""One attempt's snapshots, as a host's workers write them."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import Generic

from meshcoord_agent.core.snapshots.ledger import Ledger
from meshcoord_agent.core.snapshots.retention import P
from meshcoord_agent.core.snapshots.sharing import Holding, Sharing
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.snapshots import SAME_STEPS, SNAPSHOTS_TO_NOTICE, PartId, SnapshotId, Turn
from meshcoord_protocol.text import named_ranks

_INTERVALS_KEPT = 5


class Taking(Generic[P]):
    def __init__(
        self, ledger: Ledger[P], assignment: Assignment, warn: Callable[[str], None]
    ) -> None:
        # How many snapshots any worker has begun, and the steps of the last two.
        self.begun = 0
        self.last_steps: deque[int] = deque(maxlen=2)
        self._ledger = ledger
        self._attempt = ledger.attempt
        self._assignment = assignment
        self._warn = warn
        # By local rank: how many it has begun, and its session with the count before that one's.
        self._counts = Counter[int]()
        self._sessions: dict[int, tuple[int, int]] = {}
        self._sharings: dict[P, Sharing] = {}
        self._writers: dict[Holding, int] = {}
        self._unshared: set[Holding] = set()
        self._written_at: deque[float] = deque(maxlen=_INTERVALS_KEPT + 1)

    @property
    def interval(self) -> float:
        """The usual seconds from one snapshot to the next. 0 until there have been two."""
        return median([b - a for a, b in pairwise(self._written_at)] or [0.0])

    @property
    def reached(self) -> int:
        """The number of the latest snapshot that any worker has begun."""
        return self._first + self.begun

    def is_abandoned(self, part: P) -> bool:
        """Whether a rank has gone on to a later snapshot, and has left this one unwritten."""
        count = part.id.snapshot.number - self._first
        return any(n > count and rank not in part.written for rank, n in self._counts.items())

    def enter(self, local_rank: int, step: int, turn: Turn) -> tuple[PartId, bool]:
        """The part that a rank's request is about, and whether it is the first to reach that."""
        writer, before = self._sessions.get(local_rank, (turn.writer, 0))
        if writer != turn.writer:
            before = self._counts[local_rank]
        self._sessions[local_rank] = turn.writer, before
        count = self._counts[local_rank] = before + turn.count

        ours, snapshot = self._assignment, SnapshotId(*self._attempt, self._first + count, step)
        if is_first := count > self.begun:
            self.begun = count
            self.last_steps.append(step)
            if count == SNAPSHOTS_TO_NOTICE:
                self._check_all_take_part()
        else:
            self._check_steps_agree(local_rank, snapshot)
        return PartId(snapshot, ours.host_rank, ours.hosts), is_first

    def sharing(self, part: P) -> Sharing:
        if part not in self._sharings:
            self._sharings = {p: each for p, each in self._sharings.items() if not p.is_dropped}
            self._sharings[part] = Sharing(self._writers, self._unshared)
        return self._sharings[part]

    def are_others_near(self, local_rank: int) -> bool:
        """A rank that has yet to begin the snapshot before this one's won't be here in a moment."""
        slowest = min(self._counts[rank] for rank in range(len(self._assignment.ranks)))
        return slowest >= self._counts[local_rank] - 1

    def commit(self, part: P, local_rank: int, size: int, now: float) -> bool:
        """Note that a rank has written its buffer. False if the part must be dropped."""
        part.written.add(local_rank)
        part.sizes[local_rank] = size
        if not part.is_written:
            return True
        part.written_at = now
        self._written_at.append(now)
        writers = self.sharing(part).settle()
        self._writers = writers or {}
        if writers is None:
            self._warn(
                f"a snapshot was dropped: at step {part.id.snapshot.step}, ranks came to differ in "
                "a tensor that only one of them kept. Each keeps its own from now on."
            )
        return writers is not None

    @property
    def _first(self) -> int:
        return self._ledger.restored.number if self._ledger.restored else 0

    def _check_steps_agree(self, local_rank: int, ours: SnapshotId) -> None:
        for part in self._ledger.parts.values():
            theirs = part.id.snapshot
            if (part.attempt, theirs.number) == (self._attempt, ours.number) and theirs != ours:
                rank = self._assignment.ranks[local_rank]
                self._warn(
                    f"ranks call snapshot() at different steps: rank {rank} at {ours.step}, where "
                    f"another did at {theirs.step}. {SAME_STEPS}"
                )

    def _check_all_take_part(self) -> None:
        ranks = enumerate(self._assignment.ranks)
        if idle := [rank for local_rank, rank in ranks if not self._counts[local_rank]]:
            self._warn(f"some ranks don't call snapshot(): {named_ranks(idle)}. {SAME_STEPS}")

"""One generation's snapshots, as its workers write them."""

from __future__ import annotations

import asyncio
import time
from collections import Counter, deque
from itertools import pairwise
from statistics import median
from weakref import WeakKeyDictionary

from meshcoord_agent.snapshots.buffers import Buffer
from meshcoord_agent.snapshots.parts import Part
from meshcoord_agent.snapshots.sharing import Holding, Sharing
from meshcoord_agent.snapshots.store import Store
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_common.condition import Condition
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.snapshots import (
    SAME_STEPS,
    SNAPSHOTS_TO_NOTICE,
    PartId,
    Reserve,
    Share,
    Shared,
    SnapshotId,
    starts_of,
)
from meshcoord_protocol.text import named_ranks

_INTERVALS_KEPT = 5
_WRITER_SECONDS = 0.1


class Taking:
    def __init__(self, store: Store, assignment: Assignment) -> None:
        # The steps of the last two snapshots that any worker has begun.
        self.last_steps: deque[int] = deque(maxlen=2)
        self._store = store
        self._assignment = assignment
        # How many snapshots each local rank has begun, and the most that any has.
        self._counts = Counter[int]()
        self._begun = 0
        self._beginning = asyncio.Lock()
        # What each local rank is writing: the part, and its pieces' sizes.
        self._writing: dict[int, tuple[Part, tuple[int, ...]]] = {}
        self._sharings: WeakKeyDictionary[Part, Sharing] = WeakKeyDictionary()
        self._offers = Condition()
        self._writers: dict[Holding, int] = {}
        self._unshared: set[Holding] = set()
        self._written_at: deque[float] = deque(maxlen=_INTERVALS_KEPT + 1)
        self._checksums = BackgroundTasks(log_crash)
        self._unfinished_checksums = 0

    @property
    def interval(self) -> float:
        """The usual seconds from one snapshot to the next. 0 until there have been two."""
        return median([b - a for a, b in pairwise(self._written_at)] or [0.0])

    async def share(self, local_rank: int, share: Share) -> Shared:
        if not (part := await self._next_part(local_rank, share.step)):
            return Shared((local_rank,) * len(share.keys))
        sharing = self._sharings[part]
        sharing.offer(local_rank, share)
        self._offers.changed()
        # A rank that is a whole snapshot behind won't be here in a moment.
        if self._counts[local_rank] <= min(self._counts[rank] for rank in range(part.ranks)):
            await self._offers.until(
                lambda: not sharing.awaits_writers(local_rank), _WRITER_SECONDS
            )
        return sharing.answer(local_rank)

    async def reserve(self, local_rank: int, reserve: Reserve) -> Buffer | None:
        part = await self._next_part(local_rank, reserve.step)
        self._counts[local_rank] += 1
        self._writing.pop(local_rank, None)
        size = starts_of(reserve.sizes)[-1]
        if part and (buffer := await self._store.provide(part, local_rank, size)):
            self._writing[local_rank] = part, reserve.sizes
            return buffer
        return None

    def commit(self, local_rank: int) -> None:
        part, sizes = self._writing.pop(local_rank, (None, ()))
        if not part or part.is_dropped:
            return
        part.written.add(local_rank)
        if part.is_written:
            self._on_written(part)
        self._unfinished_checksums += 1
        self._checksums.start(self._checksum(part, local_rank, sizes))

    async def settle(self) -> None:
        """Wait until all that has been written is whole."""
        await self._store.state.until(lambda: not self._unfinished_checksums)

    async def _next_part(self, local_rank: int, step: int) -> Part | None:
        """None if this rank's next snapshot can't come to be whole."""
        ours, number = self._assignment, self._counts[local_rank] + 1
        key = PartId(SnapshotId(ours.generation, number, step), ours.host_rank, ours.hosts)
        async with self._beginning:
            if number > self._begun:
                self._begun = number
                self.last_steps.append(step)
                self._store.state.changed()
                if number == SNAPSHOTS_TO_NOTICE:
                    self._check_all_take_part()
                part = await self._store.add_own(key, len(ours.ranks))
                self._sharings[part] = Sharing(self._writers, self._unshared)
        if key not in self._store.parts:
            self._check_steps_agree(local_rank, key.snapshot)
        return self._store.parts.get(key)

    def _check_steps_agree(self, local_rank: int, ours: SnapshotId) -> None:
        for part in self._sharings:
            theirs = part.id.snapshot
            if theirs.number == ours.number and theirs.step != ours.step:
                rank = self._assignment.ranks[local_rank]
                self._store.warn_once(
                    f"ranks call snapshot() at different steps: rank {rank} at {ours.step}, where "
                    f"another did at {theirs.step}. {SAME_STEPS}"
                )

    def _check_all_take_part(self) -> None:
        ranks = enumerate(self._assignment.ranks)
        if idle := [rank for local_rank, rank in ranks if not self._counts[local_rank]]:
            self._store.warn_once(
                f"some ranks don't call snapshot(): {named_ranks(idle)}. {SAME_STEPS}"
            )

    def _on_written(self, part: Part) -> None:
        part.written_at = time.monotonic()
        part.is_for_copy = part.id.snapshot.number % self._store.stride == 0
        self._written_at.append(part.written_at)
        writers = self._sharings[part].settle()
        self._writers = writers or {}
        if writers is None:
            self._store.drop(part)
            self._store.warn_once(
                f"a snapshot was dropped: at step {part.id.snapshot.step}, ranks came to differ in "
                "a tensor that only one of them kept. Each keeps its own from now on."
            )

    async def _checksum(self, part: Part, local_rank: int, sizes: tuple[int, ...]) -> None:
        def checksum() -> None:
            if buffer := part.buffers.get(local_rank):
                part.blocks[local_rank] = buffer.checksum(sizes)

        try:
            await asyncio.to_thread(checksum)
            part.is_whole = len(part.blocks) == part.ranks and not part.is_dropped
            self._store.forget_earlier_generations()
        finally:
            self._unfinished_checksums -= 1
            self._store.state.changed()

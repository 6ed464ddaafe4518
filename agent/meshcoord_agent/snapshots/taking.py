"""One generation's snapshots, as its workers write them."""

from __future__ import annotations

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from weakref import WeakKeyDictionary

from meshcoord_agent.snapshots.buffers import Buffer
from meshcoord_agent.snapshots.parts import Part
from meshcoord_agent.snapshots.sharing import Holding, Sharing
from meshcoord_agent.snapshots.store import Store
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.snapshots import PartId, Reserve, Share, Shared, SnapshotId, starts_of

_INTERVALS_KEPT = 5


class Taking:
    def __init__(self, store: Store, assignment: Assignment, say: Callable[[str], None]) -> None:
        # The steps of the last two snapshots that any worker has begun.
        self.last_steps: deque[int] = deque(maxlen=2)
        self._store = store
        self._assignment = assignment
        self._say = say
        # How many snapshots each local rank has begun, and the most that any has.
        self._counts = Counter[int]()
        self._begun = 0
        self._beginning = asyncio.Lock()
        # What each local rank is writing: the part, and its pieces' sizes.
        self._writing: dict[int, tuple[Part, tuple[int, ...]]] = {}
        self._sharings: WeakKeyDictionary[Part, Sharing] = WeakKeyDictionary()
        self._writers: dict[Holding, int] = {}
        self._unshared: set[Holding] = set()
        self._written_at: deque[float] = deque(maxlen=_INTERVALS_KEPT + 1)
        self._checksums = BackgroundTasks(log_crash)
        self._unfinished_checksums = 0
        self._has_warned = False

    @property
    def interval(self) -> float:
        """The usual seconds from one snapshot to the next. 0 until there have been two."""
        return median([b - a for a, b in pairwise(self._written_at)] or [0.0])

    async def share(self, local_rank: int, share: Share) -> Shared:
        if part := await self._next_part(local_rank, share.step):
            return self._sharings[part].on_share(local_rank, share)
        return Shared((local_rank,) * len(share.keys))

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
                part = await self._store.add_own(key, len(ours.ranks))
                self._sharings[part] = Sharing(self._writers, self._unshared)
        if key not in self._store.parts:
            self._check_steps_agree(local_rank, key.snapshot)
        return self._store.parts.get(key)

    def _check_steps_agree(self, local_rank: int, ours: SnapshotId) -> None:
        for part in self._sharings:
            theirs = part.id.snapshot
            if theirs.number == ours.number and theirs.step != ours.step and not self._has_warned:
                self._has_warned = True
                self._say(
                    f"warning: rank {self._assignment.ranks[local_rank]} called snapshot() for "
                    f"step {ours.step} where another did for step {theirs.step}. Such snapshots "
                    "can't be restored: every rank must call it at the same steps."
                )

    def _on_written(self, part: Part) -> None:
        part.written_at = time.monotonic()
        part.is_for_copy = part.id.snapshot.number % self._store.stride == 0
        self._written_at.append(part.written_at)
        writers = self._sharings[part].settle()
        self._writers = writers or {}
        if writers is None:
            self._store.drop(part)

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

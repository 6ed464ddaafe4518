"""The memory for the ledger's parts, within what this host can spare."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import NoReturn

from meshcoord_agent.core.snapshots.ledger import Ledger
from meshcoord_agent.core.snapshots.parts import Origin
from meshcoord_agent.core.snapshots.retention import FEWEST_OWN
from meshcoord_agent.snapshots.allocator import Allocator
from meshcoord_agent.snapshots.buffers import Buffer, Extent
from meshcoord_agent.snapshots.parts import Part
from meshcoord_common.condition import Condition
from meshcoord_protocol.snapshots import PartId, Put
from meshcoord_protocol.text import byte_size

# Memory is taken while a whole reserve stays free, and given back when only this much of one is.
_GIVE_BACK_AT = 0.5
_UNPINNING_SECONDS = 10.0


class PartStore:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.ledger = Ledger[Part]()
        # Told of every change to the parts, and to whatever else is in the host's holdings.
        self.state = Condition()
        # By local rank: the numbers of the buffers that its worker has pinned.
        self.pinned: dict[int, tuple[int, ...]] = {}
        self._allocator = Allocator()
        self._say = say
        self._said: set[str] = set()

    def warn_once(self, message: str) -> None:
        """Warnings that are the same up to their first colon count as one."""
        if (topic := message.partition(":")[0]) not in self._said:
            self._said.add(topic)
            self._say(f"warning: {message}")

    def add(self, part: Part, instead_of: Sequence[Part] = ()) -> Part:
        """Memory that has been used before is many times quicker to write than new memory."""
        for old in instead_of[:1]:
            # The rest of a copy that broke off may yet arrive.
            kept = () if old.receivers else old.buffers.keys() & range(part.ranks)
            part.buffers = {rank: old.buffers.pop(rank) for rank in kept}
        self.drop(*instead_of)
        if twin := self.ledger.parts.get(part.id):
            self.drop(twin)
        self.ledger.add(part)
        return part

    def drop(self, *parts: Part) -> None:
        for part in parts:
            self.ledger.remove(part)
            while part.buffers:
                self._allocator.free(part.buffers.popitem()[1])
        self.state.changed()

    def drop_all(self) -> None:
        self.drop(*self.ledger.parts.values())

    def buffers_of(self, local_rank: int) -> tuple[int, ...]:
        parts = self.ledger.parts.values()
        return tuple(p.buffers[local_rank].number for p in parts if local_rank in p.buffers)

    async def lacks_room_for_own(self) -> bool:
        """Whether another part must take an earlier one's place, though we would like it not to."""
        own = self.ledger.own_by_worth()
        if not (own and self.ledger.free_slots):
            return False
        while why_not := await self._allocator.shortage(_largest(own) + self._promised()):
            copies = [part for part in self.ledger.by_worth() if part.origin is Origin.COPY]
            if len(own) >= FEWEST_OWN or not copies:
                self._warn_of_memory(f"keeping fewer snapshots: {why_not}")
                return True
            await self._give_up(copies[0], why_not)
        return False

    def add_own(self, key: PartId, ranks: int, is_short: bool = False) -> Part:
        """Begin a part for our workers to write. Its buffers come with `provide`."""
        return self.add(Part(key, Origin.OWN, ranks), self.ledger.replaced_by_own(is_short))

    async def provide(self, part: Part, local_rank: int, size: int) -> Buffer | None:
        """A buffer for one of our workers. Copies, and then older parts, make room for it."""
        if (buffer := self._reuse(part, local_rank, size)) or part.is_dropped:
            return buffer
        buffer = Buffer(size)
        if why_not := await self.allocate(buffer.all(), part):
            self._warn_of_memory(
                f"keeping no snapshots: one needs {byte_size(size)}, and {why_not}"
            )
            self.drop(part)
        return self._attach(part, local_rank, buffer)

    async def add_copy(self, put: Put) -> Part | None:
        """Make room for a copy, unless our own would then lack it. It allocates nothing yet."""
        ledger, size, why_not = self.ledger, sum(put.sizes), ""
        while _largest(ledger.replaced_by_copy(put.part, put.settled, False)[:1]) < size:
            own = ledger.own_by_worth()
            headroom = max(0, FEWEST_OWN - len(own)) * _largest(own) + self._promised()
            why_not = await self._allocator.shortage(size + headroom)
            if not why_not or len(own := ledger.own_by_worth()) <= FEWEST_OWN:
                break
            await self._give_up(own[0], why_not)
        replaced = ledger.replaced_by_copy(put.part, put.settled, is_short=bool(why_not))
        if why_not:
            self._warn_of_memory(f"keeping fewer copies of other hosts' snapshots: {why_not}")
            if _largest(replaced[:1]) < size:
                return None

        part = Part(put.part, Origin.COPY, len(put.sizes), dict(enumerate(put.sizes)))
        part.is_retained = put.is_retained
        if put.manifest:
            part.blocks = dict(enumerate(put.manifest.buffers))
        self.add(part, replaced)
        for local_rank, its_size in part.sizes.items():
            part.buffers[local_rank] = self._reuse(part, local_rank, its_size) or Buffer(its_size)
        return part

    async def allocate(self, extents: Sequence[Extent], part: Part) -> str:
        """Take memory for this part, if need be from other snapshots' parts. Or say why not."""
        while why_not := await self._allocator.allocate(extents, self._promised()):
            parts = self.ledger.by_worth(with_retained=part.origin is Origin.FETCHED)
            others = (each for each in parts if each.id.snapshot != part.id.snapshot)
            if not (least_needed := next(others, None)):
                break
            await self._give_up(least_needed, why_not)
        return why_not

    async def watch_memory(self) -> NoReturn:
        """Give memory back when the job comes to need it."""
        while True:
            await self.state.until(lambda: self.ledger.parts)
            shortage, pause = await self._allocator.look(_GIVE_BACK_AT)
            parts = self.ledger.by_worth(with_retained=True) if shortage else []
            # A worker that hasn't let go of one buffer wouldn't of another.
            if parts := [p for p in parts if p.origin is Origin.COPY or not self._is_unpinning()]:
                await self._give_up(parts[0], str(shortage))
            else:
                await asyncio.sleep(pause)

    def _promised(self) -> int:
        """The memory that copies will take as the rest of their bytes arrive."""
        copies = (p for p in self.ledger.parts.values() if p.origin is Origin.COPY)
        return sum(b.unallocated for p in copies if not p.is_whole for b in p.buffers.values())

    def _is_unpinning(self) -> bool:
        return any(set(its) - set(self.buffers_of(rank)) for rank, its in self.pinned.items())

    def _reuse(self, part: Part, local_rank: int, size: int) -> Buffer | None:
        buffer = part.buffers.get(local_rank)
        if buffer and not buffer.suits(size):
            self._allocator.free(part.buffers.pop(local_rank))
        return part.buffers.get(local_rank)

    def _attach(self, part: Part, local_rank: int, buffer: Buffer) -> Buffer | None:
        if part.is_dropped:
            self._allocator.free(buffer)
            return None
        part.buffers[local_rank] = buffer
        return buffer

    async def _give_up(self, part: Part, why: str) -> None:
        """Pinned memory comes back only once the workers have let go of it."""
        was_unpinning = self._is_unpinning()
        what = "copies of other hosts' snapshots" if part.origin is Origin.COPY else "snapshots"
        self._warn_of_memory(f"keeping fewer {what}: {why}")
        self.drop(part)
        if not was_unpinning:
            await self.state.until(lambda: not self._is_unpinning(), _UNPINNING_SECONDS)

    def _warn_of_memory(self, what: str) -> None:
        self.warn_once(f"for lack of memory, this host is {what}. Training goes on.")


def _largest(parts: Sequence[Part]) -> int:
    return max((part.capacity for part in parts), default=0)

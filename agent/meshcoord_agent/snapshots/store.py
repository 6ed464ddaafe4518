"""The memory for the ledger's parts, within what this host can spare."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import NoReturn

from meshcoord_agent.core.snapshots.ledger import Ledger
from meshcoord_agent.core.snapshots.parts import Origin
from meshcoord_agent.snapshots.allocator import Allocator
from meshcoord_agent.snapshots.buffers import Buffer, Extent
from meshcoord_agent.snapshots.parts import Part
from meshcoord_common.condition import Condition
from meshcoord_protocol.snapshots import Manifest, PartId
from meshcoord_protocol.text import byte_size

# Memory is taken while a whole reserve stays free, and given back when only this much of one is.
_GIVE_BACK_AT = 0.5


class PartStore:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.ledger = Ledger[Part]()
        # Told of every change to the parts, and to whatever else is in the host's holdings.
        self.state = Condition()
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
            is_arriving = old.origin is Origin.COPY and not old.is_whole
            kept = () if is_arriving else old.buffers.keys() & range(part.ranks)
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

    async def add_own(self, key: PartId, ranks: int) -> Part:
        """Begin a part for our workers to write. Its buffers come with `provide`."""
        own = self.ledger.own_by_worth()
        is_short = bool(own and self.ledger.free_slots) and not await self._fits(_largest(own))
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

    async def add_copy(self, manifest: Manifest) -> Part | None:
        """Make room for a copy, unless our own snapshots would then lack it."""
        headroom = self.ledger.free_slots * _largest(self.ledger.own_by_worth())
        size = sum(blocks.end for blocks in manifest.buffers)
        why_not = await self._allocator.shortage(size + headroom)
        replaced = self.ledger.replaced_by_copy(manifest.part, is_short=bool(why_not))
        if why_not and _largest(replaced[:1]) < size:
            self._warn_of_memory(f"keeping fewer copies of other hosts' snapshots: {why_not}")
            return None

        part = self.add(Part.of(manifest, Origin.COPY), replaced)
        for local_rank, blocks in part.blocks.items():
            if not part.is_dropped and not self._reuse(part, local_rank, blocks.end):
                buffer = Buffer(blocks.end)
                if why_not := await self._allocator.allocate(buffer.all(), headroom):
                    self._give_up(part, why_not)
                self._attach(part, local_rank, buffer)
        return None if part.is_dropped else part

    async def allocate(self, extents: Sequence[Extent], part: Part) -> str:
        """Take memory for this part, if need be from other snapshots' parts. Or say why not."""
        while why_not := await self._allocator.allocate(extents):
            parts = self.ledger.by_worth(with_retained=part.origin is Origin.FETCHED)
            others = (each for each in parts if each.id.snapshot != part.id.snapshot)
            if not (least_needed := next(others, None)):
                break
            self._give_up(least_needed, why_not)
        return why_not

    async def watch_memory(self) -> NoReturn:
        """Give memory back when the job comes to need it."""
        while True:
            await self.state.until(lambda: self.ledger.parts)
            shortage, pause = await self._allocator.look(_GIVE_BACK_AT)
            if shortage and (parts := self.ledger.by_worth(with_retained=True)):
                self._give_up(parts[0], str(shortage))
            else:
                await asyncio.sleep(pause)

    async def _fits(self, size: int) -> bool:
        """Whether another part of our own does, if need be in place of copies."""
        while why_not := await self._allocator.shortage(size):
            copies = [part for part in self.ledger.by_worth() if part.origin is Origin.COPY]
            if not copies:
                self._warn_of_memory(f"keeping fewer snapshots: {why_not}")
                return False
            self._give_up(copies[0], why_not)
        return True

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

    def _give_up(self, part: Part, why: str) -> None:
        what = "copies of other hosts' snapshots" if part.origin is Origin.COPY else "snapshots"
        self._warn_of_memory(f"keeping fewer {what}: {why}")
        self.drop(part)

    def _warn_of_memory(self, what: str) -> None:
        self.warn_once(f"for lack of memory, this host is {what}. Training goes on.")


def _largest(parts: Sequence[Part]) -> int:
    return max((part.capacity for part in parts), default=0)

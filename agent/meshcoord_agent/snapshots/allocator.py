"""Taking memory for buffers only where the job can spare it, and giving it back."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from meshcoord_agent.processes import linux
from meshcoord_agent.processes.memory import Memory, Room
from meshcoord_agent.snapshots.buffers import Buffer, Extent
from meshcoord_common.condition import Condition


class Allocator:
    def __init__(self) -> None:
        self._memory = Memory()
        # It both frees and checks, so that each check sees all that was freed before it.
        self._thread = ThreadPoolExecutor(1, "snapshot memory")
        self._checking = asyncio.Lock()
        # Ranks' buffers are allocated side by side. These bytes are granted, and not yet all taken.
        self._granted = 0
        self._state = Condition()

    async def shortage(self, wanted: int) -> str:
        """Why this many more bytes are too many. Empty if they aren't."""
        room = await asyncio.wrap_future(self._thread.submit(self._memory.shortage, 1, wanted))
        return str(room or "")

    async def look(self, reserves: float) -> tuple[Room | None, float]:
        return await asyncio.wrap_future(self._thread.submit(self._memory.look, reserves))

    async def allocate(self, extents: Sequence[Extent], headroom: int = 0) -> str:
        """Take the memory for these, if `headroom` more would fit. Or say why not."""
        size = sum(each.size for each in extents)
        async with self._checking:
            if await self.shortage(self._granted + size + headroom):
                await self._state.until(lambda: not self._granted)
                if why_not := await self.shortage(size + headroom):
                    return why_not
            self._granted += size
        try:
            await asyncio.to_thread(_take, extents)
        except OSError as error:
            return f"the kernel refused it: {error.strerror}"
        finally:
            self._granted -= size
            self._state.changed()
        return ""

    def free(self, buffer: Buffer) -> None:
        """Give its memory back, even if a worker or a worker's child still has it mapped."""
        self._thread.submit(lambda: linux.punch_hole(buffer.fd, buffer.offset, buffer.size))


def _take(extents: Sequence[Extent]) -> None:
    for each in extents:
        each.allocate()

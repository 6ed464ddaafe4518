"""Bringing the blocks that a restoring worker needs to this host, and verifying each of them."""

from __future__ import annotations

import asyncio
import errno
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate, groupby
from typing import TypeVar

from meshcoord_agent.core.snapshots.parts import Origin
from meshcoord_agent.snapshots.buffers import Buffer, MemoryFile, joined
from meshcoord_agent.snapshots.disk.reading import DiskReader
from meshcoord_agent.snapshots.parts import Part
from meshcoord_agent.snapshots.peers.connection import (
    BROKEN,
    all_or_none,
    connect,
    connections_for,
    why_broken,
)
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.snapshots import (
    ALIGNMENT,
    Fetch,
    GetBlocks,
    PartId,
    Peer,
    PeerRequest,
    SnapshotId,
)
from meshcoord_protocol.text import listed

T = TypeVar("T")

_OUR_OWN_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_VERIFYING_THREADS = min(4, len(os.sched_getaffinity(0)))


class Fetching:
    """For one call of restore()."""

    def __init__(
        self,
        store: PartStore,
        assignment: Assignment,
        holders_of: Callable[[PartId], Awaitable[Sequence[Peer]]],
        disk: DiskReader | None,
        say: Callable[[str], None],
    ) -> None:
        # The hosts that have sent us any of each snapshot.
        self.sources: dict[SnapshotId, set[str]] = defaultdict(set)
        self.from_disk: set[SnapshotId] = set()
        self._store, self._disk = store, disk
        self._slot = assignment.host_rank, assignment.hosts
        # After a resize, a rank reads from every old one. A file for each would be too many.
        self._others_file: MemoryFile | None = None
        self._holders_of = holders_of
        self._say = say
        self._locks: dict[tuple[PartId, int | None], asyncio.Lock] = defaultdict(asyncio.Lock)
        # The blocks of each buffer that are here and sound.
        self._verified: dict[tuple[Part, int], set[int]] = defaultdict(set)
        # Each would cost its timeout again at every fetch.
        self._unreachable: dict[str, str] = {}

    async def fetch(self, reader: int, request: Fetch) -> Part:
        """Raises Unavailable if there is no good copy of some block."""
        async with self._locks[request.part, None]:
            part = self._store.ledger.parts.get(request.part)
            if not part or not (part.is_whole or part.readers):
                part = await self._begin(request.part)
            part.readers.add(reader)
        if (local_rank := request.local_rank) >= part.ranks:
            return part
        async with self._locks[request.part, local_rank]:
            verified = self._verified[part, local_rank]
            spans = zip(request.starts, request.ends, strict=True)
            lacking = sorted(part.blocks[local_rank].covering(spans) - verified)
            if (
                lacking
                and part.is_whole
                and (lacking := await self._verify(part, local_rank, lacking))
            ):
                self._say(f"warning: this host's copy of step {part.id.snapshot.step} is damaged")
            if lacking:
                await self._get(part, local_rank, lacking)
        return part

    def release(self, reader: int) -> None:
        """Let go of the parts that a rank has read. One that was fetched whole is worth keeping."""
        for part in list(self._store.ledger.parts.values()):
            was_read = reader in part.readers
            part.readers.discard(reader)
            if was_read and not part.readers and not part.is_whole:
                verified = (self._verified[part, rank] for rank in range(part.ranks))
                sizes = (part.blocks[rank].sizes for rank in range(part.ranks))
                part.is_whole = list(map(len, verified)) == list(map(len, sizes))
                if not part.is_whole:
                    self._store.drop(part)
        self._store.state.changed()

    async def _begin(self, key: PartId) -> Part:
        async def get_part(peer: Peer) -> Part:
            async with connect(peer.endpoint) as connection:
                manifest = (await connection.ask(PeerRequest(GetBlocks(key)))).manifest
            if not manifest or manifest.part != key:
                raise Unavailable("it sent another part")
            return Part.of(manifest, Origin.FETCHED)

        async def read_part(disk: DiskReader) -> Part:
            return Part.of(await disk.manifest(key), Origin.FETCHED)

        part, file = await self._from_any_holder(key, get_part, read_part), None
        if (key.host_rank, key.hosts) != self._slot:
            file = self._others_file = self._others_file or MemoryFile()
        part.buffers = {rank: Buffer(blocks.end, file) for rank, blocks in part.blocks.items()}
        return self._store.add(part)

    async def _get(self, part: Part, local_rank: int, lacking: list[int]) -> None:
        blocks, buffer = part.blocks[local_rank], part.buffers[local_rank]
        extents = joined(buffer.extents(blocks, lacking))
        if not part.is_whole and (why_not := await self._store.allocate(extents, part)):
            raise Unavailable(f"there is no memory to fetch it into: {why_not}")

        async def get_share(peer: Peer, numbers: list[int]) -> list[int]:
            async with connect(peer.endpoint) as connection:
                await connection.ask(PeerRequest(GetBlocks(part.id, local_rank, tuple(numbers))))
                await connection.receive_bytes(joined(buffer.extents(blocks, numbers), ALIGNMENT))
            return await self._verify(part, local_rank, numbers)

        async def get_blocks(peer: Peer) -> None:
            nonlocal lacking
            size = sum(blocks.sizes[number] for number in lacking)
            count = -(-connections_for(size * part.ranks) // part.ranks)
            shares = _equal_shares(lacking, blocks.sizes, count)
            damaged = await all_or_none(get_share(peer, share) for share in shares)
            if lacking := [number for some in damaged for number in some]:
                raise Unavailable("its copy is damaged")
            self.sources[part.id.snapshot].add(peer.host)

        async def read_blocks(disk: DiskReader) -> None:
            await disk.fill(part.id, local_rank, lacking, buffer)
            self._verified[part, local_rank].update(lacking)
            self.from_disk.add(part.id.snapshot)

        try:
            await self._from_any_holder(part.id, get_blocks, read_blocks)
        except Unavailable:
            part.is_whole = False
            raise

    async def _from_any_holder(
        self,
        key: PartId,
        get: Callable[[Peer], Awaitable[T]],
        read: Callable[[DiskReader], Awaitable[T]],
    ) -> T:
        reasons = []
        for peer in await self._holders_of(key):
            if not (why := self._unreachable.get(peer.host)):
                try:
                    return await get(peer)
                except BROKEN as error:
                    if isinstance(error, OSError) and error.errno in _OUR_OWN_ERRORS:
                        raise
                    why = why_broken(error)
                    if not isinstance(error, Unavailable):
                        self._unreachable[peer.host] = why
            reasons.append(f"host {peer.host}: {why}")
        if self._disk and self._disk.may_have(key.snapshot):
            try:
                return await read(self._disk)
            except Unavailable as error:
                if not reasons:
                    raise
                reasons.append(str(error))
        tried = f" ({listed(reasons, '; ')})" if reasons else ""
        raise Unavailable(f"there is no good copy{tried}")

    async def _verify(self, part: Part, local_rank: int, numbers: list[int]) -> list[int]:
        """Returns the blocks that are damaged."""
        blocks, buffer = part.blocks[local_rank], part.buffers[local_rank]
        shares = filter(None, (numbers[n::_VERIFYING_THREADS] for n in range(_VERIFYING_THREADS)))
        found = await asyncio.gather(
            *(asyncio.to_thread(buffer.damaged, blocks, s) for s in shares)
        )
        damaged = set[int]().union(*found)
        self._verified[part, local_rank].update(set(numbers) - damaged)
        return sorted(damaged)


def _equal_shares(numbers: list[int], sizes: Sequence[int], count: int) -> list[list[int]]:
    """Runs of these blocks, with about as many bytes in each."""
    *starts, total = accumulate((sizes[number] for number in numbers), initial=0)
    shares = groupby(zip(starts, numbers, strict=True), lambda each: each[0] * count // (total + 1))
    return [[number for _, number in share] for _, share in shares]

"""Fetching other hosts' parts for a restore."""

import asyncio
import os
from types import SimpleNamespace

import psutil

from meshcoord_agent.core.snapshots.parts import Origin
from meshcoord_agent.snapshots.buffers import Buffer, MemoryFile
from meshcoord_agent.snapshots.fetching import Fetching
from meshcoord_agent.snapshots.parts import Part
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_protocol.snapshots import Fetch, PartId, Peer, SnapshotId
from tests.agent.snapshots.support import blocks_of, listening

HOSTS, RANKS = 32, 8


def test_a_resize_takes_no_file_for_each_old_rank():
    theirs, file = PartStore(print), MemoryFile()
    keys = [PartId(SnapshotId(0, 0, 1, 1), host_rank, HOSTS) for host_rank in range(HOSTS)]
    for key in keys:
        part = theirs.add(Part(key, Origin.COPY, RANKS, is_whole=True))
        for rank in range(RANKS):
            buffer = part.buffers[rank] = Buffer(128, file)
            os.pwrite(buffer.fd, bytes([key.host_rank, rank]), buffer.offset)
            part.blocks[rank] = blocks_of(buffer, [2, 2])

    async def fetch_all():
        async def holders_of(_):
            return [Peer("b", listener.endpoint)]

        listener = listening(theirs)
        fetching = Fetching(
            PartStore(print), SimpleNamespace(host_rank=0, hosts=1), holders_of, None, print
        )
        files = psutil.Process().num_fds()
        for key, rank in ((key, rank) for key in keys for rank in range(RANKS)):
            buffer = (await fetching.fetch(0, Fetch(key, rank, (0,), (2,)))).buffers[rank]
            assert os.pread(buffer.fd, 2, buffer.offset) == bytes([key.host_rank, rank])
        assert psutil.Process().num_fds() - files < HOSTS
        await listener.close()

    asyncio.run(fetch_all())

import asyncio
import os
import socket
from concurrent.futures import ThreadPoolExecutor

from meshcoord_agent.core.snapshots.parts import Origin
from meshcoord_agent.snapshots.buffers import Buffer
from meshcoord_agent.snapshots.checksums import checksum
from meshcoord_agent.snapshots.parts import Part
from meshcoord_agent.snapshots.peers.listener import Listener
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_protocol.snapshots import PartId, SnapshotId, starts_of

INDEX = b"an index"


def listening(store, uses_tls=False):
    return Listener(store, socket.create_server(("127.0.0.1", 0)), "127.0.0.1", uses_tls, print)


def blocks_of(buffer, sizes):
    part = Part(PartId(SnapshotId(0, 0, 1, 1), 0, 1), Origin.OWN, 1, buffers={0: buffer})
    with ThreadPoolExecutor(1) as thread:  # There may be a loop in this one.
        return thread.submit(asyncio.run, checksum(part, 0, sizes)).result()


def host(host_rank, *ranks, number=1, store=None):
    """A store whose workers have each written these pieces."""
    store = store or PartStore(lambda _: None)
    key = PartId(SnapshotId(0, 0, number, number), host_rank, 2)
    part = store.add(Part(key, Origin.OWN, len(ranks), is_whole=True))
    for local_rank, data in enumerate(ranks):
        sizes = list(map(len, pieces := [*data, INDEX + bytes([host_rank])]))
        *starts, part.sizes[local_rank] = starts_of(sizes)
        buffer = part.buffers[local_rank] = Buffer(part.sizes[local_rank])
        for start, piece in zip(starts, pieces, strict=True):
            os.pwrite(buffer.fd, piece, start)
        part.blocks[local_rank] = blocks_of(buffer, sizes)
    return store, part


def contents(part):
    return [os.pread(part.buffers[rank].fd, part.sizes[rank], 0) for rank in range(part.ranks)]

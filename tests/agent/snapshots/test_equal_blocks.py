"""A copy between two agents: it arrives whole, and what the receiver has too isn't sent."""

import asyncio
import os
import time
from math import inf
from random import Random

import pytest

from meshcoord_agent.core.snapshots.parts import Origin
from meshcoord_agent.snapshots import equal_blocks
from meshcoord_agent.snapshots.buffers import Buffer
from meshcoord_agent.snapshots.connection import Connection
from meshcoord_agent.snapshots.copying import hand_over
from meshcoord_agent.snapshots.listener import Listener
from meshcoord_agent.snapshots.parts import Part, PartDropped
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_protocol.snapshots import PartId, Peer, SnapshotId, starts_of
from tests.support.harness import PATIENCE

# The first spans three blocks, and the last is the size of a step counter.
LARGE, MEDIUM, OTHER, TINY = (Random(n).randbytes(n) for n in (9_000_001, 70_001, 70_002, 4))
INDEX = b"an index"


def host(host_rank, *ranks, generation=0):
    """A store whose workers have each written these pieces."""
    store, key = PartStore(lambda _: None), PartId(SnapshotId(generation, 0, 1, 1), host_rank, 2)
    part = store.add(Part(key, Origin.OWN, len(ranks)))
    for local_rank, data in enumerate(ranks):
        sizes = list(map(len, pieces := [*data, INDEX + bytes([host_rank])]))
        buffer = part.buffers[local_rank] = Buffer(starts_of(sizes)[-1])
        for start, piece in zip(starts_of(sizes), pieces, strict=False):
            os.pwrite(buffer.fd, piece, start)
        part.blocks[local_rank] = buffer.checksum(sizes)
    part.is_whole = True
    return store, part


def contents(part):
    return [os.pread(part.buffers[rank].fd, part.blocks[rank].end, 0) for rank in range(part.ranks)]


@pytest.fixture
def bytes_sent(monkeypatch):
    """Copies a part, checks that it has arrived whole, and returns how much of it was sent."""
    sent, send_bytes = [], Connection.send_bytes

    async def counting(connection, extents):
        sent.extend(extents := list(extents))
        await send_bytes(connection, extents)

    async def copy(sender, part, receiver, meanwhile, uses_tls):
        listener = Listener(receiver, "127.0.0.1", 0, uses_tls)
        copying = asyncio.create_task(hand_over(sender, [Peer("b", listener.endpoint)]))
        while part.id not in receiver.ledger.parts or not receiver.ledger.parts[part.id].buffers:
            assert not copying.done()
            await asyncio.sleep(0)
        meanwhile()
        receiver.state.changed()
        assert await copying
        await listener.close()

    def run(sender, part, receiver, meanwhile=lambda: None, uses_tls=False):
        asyncio.run(copy(sender, part, receiver, meanwhile, uses_tls))
        assert receiver.ledger.parts[part.id].is_whole
        assert contents(receiver.ledger.parts[part.id]) == contents(part)
        return sum(extent.size for extent in sent)

    monkeypatch.setattr(Connection, "send_bytes", counting)
    return run


def about(size):
    """Indexes and the padding between pieces are sent too."""
    return pytest.approx(size + 100, abs=100)


@pytest.mark.parametrize("uses_tls", [False, True])
@pytest.mark.parametrize(
    ("ours", "lacking"),
    [
        ([[LARGE, TINY, MEDIUM], [OTHER]], []),
        ([[OTHER, TINY, MEDIUM, LARGE]], []),
        ([[MEDIUM], [], [LARGE]], [TINY, OTHER]),
        ([[LARGE[:-1] + b"!", TINY, MEDIUM], [OTHER]], [LARGE[8 * 2**20 :]]),
        ([[TINY]], [LARGE, MEDIUM, OTHER]),
    ],
    ids=["the same", "in other places", "some", "but for one byte", "next to none"],
)
def test_only_what_the_receiver_lacks_is_sent(bytes_sent, ours, lacking, uses_tls):
    sender, (receiver, _) = host(0, [LARGE, TINY, MEDIUM], [OTHER]), host(1, *ours)
    assert bytes_sent(*sender, receiver, uses_tls=uses_tls) == about(sum(map(len, lacking)))


def test_a_block_that_is_damaged_on_the_receiver_is_sent(bytes_sent):
    receiver, own = host(1, [MEDIUM, LARGE])
    os.pwrite(own.buffers[0].fd, b"damage", 7)
    assert bytes_sent(*host(0, [MEDIUM, LARGE]), receiver) == about(len(MEDIUM))


@pytest.mark.parametrize("finishes", [True, False])
def test_a_receiver_that_is_still_writing_is_given_a_moment(bytes_sent, finishes):
    receiver, own = host(1, [LARGE])
    own.is_whole = False
    sent = bytes_sent(*host(0, [LARGE]), receiver, lambda: setattr(own, "is_whole", finishes))
    assert sent == about(0 if finishes else len(LARGE))


@pytest.mark.parametrize(
    ("ours", "generation", "waits"),
    [([MEDIUM, TINY], 0, True), ([OTHER, TINY], 0, False), ([OTHER, TINY], 1, True)],
)
def test_it_waits_again_if_that_paid_or_after_a_restart_until_its_part_is_dropped(
    monkeypatch, ours, generation, waits
):
    monkeypatch.setattr(equal_blocks, "_WRITING_SECONDS", inf)
    (_, theirs), (receiver, _) = host(0, [MEDIUM, TINY]), host(1, ours)
    _, later = host(0, [MEDIUM, TINY], generation=generation)

    async def run():
        equal = equal_blocks.EqualBlocks(receiver)
        assert await equal.fill(theirs, inf)
        own = receiver.add(Part(PartId(later.id.snapshot, 1, 2), Origin.OWN, 1))
        filling = asyncio.create_task(equal.fill(later, inf))
        await asyncio.sleep(0)
        assert filling.done() is not waits
        receiver.drop(own)
        assert await asyncio.wait_for(filling, PATIENCE) == ()

    asyncio.run(run())


def test_nothing_is_filled_in_past_the_deadline_or_once_the_copy_is_dropped():
    (sender, theirs), (receiver, _) = host(0, [MEDIUM]), host(1, [MEDIUM])

    def found(deadline):
        filling = equal_blocks.EqualBlocks(receiver).fill(theirs, deadline)
        return [each.blocks for each in asyncio.run(filling)]

    assert (found(inf), found(time.monotonic())) == ([(0,)], [])
    sender.drop(theirs)
    with pytest.raises(PartDropped):
        found(inf)

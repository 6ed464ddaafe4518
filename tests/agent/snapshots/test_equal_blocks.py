"""A copy between two agents: it arrives whole, and what the receiver has too isn't sent."""

import asyncio
import os
import time
from math import inf
from random import Random

import pytest

from meshcoord_agent.snapshots.parts import PartDropped
from meshcoord_agent.snapshots.peers import equal_blocks
from meshcoord_agent.snapshots.peers.connection import Connection
from meshcoord_agent.snapshots.peers.copying import hand_over
from meshcoord_protocol.snapshots import Peer
from tests.agent.snapshots.support import contents, host, listening

# The first spans three blocks, and the last is the size of a step counter.
LARGE, MEDIUM, OTHER, TINY = (Random(n).randbytes(n) for n in (9_000_001, 70_001, 70_002, 4))


@pytest.fixture
def bytes_sent(monkeypatch):
    """Copies a part, checks that it has arrived whole, and returns how much of it was sent."""
    sent, send_extent = [], Connection._send_extent

    def counting(connection, extent):
        sent.append(extent)
        send_extent(connection, extent)

    async def copy(sender, part, receiver, meanwhile, uses_tls):
        listener = listening(receiver, uses_tls)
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

    monkeypatch.setattr(Connection, "_send_extent", counting)
    return run


def about(size):
    """Indexes and the padding between pieces are sent too."""
    return pytest.approx(size + 150, abs=150)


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


def test_nothing_is_filled_in_past_the_deadline_or_once_the_copy_is_dropped():
    (sender, theirs), (receiver, _) = host(0, [MEDIUM]), host(1, [MEDIUM])

    def found(deadline):
        filling = equal_blocks.fill(receiver, theirs, (), deadline)
        return [each.blocks for each in asyncio.run(filling)]

    assert (found(inf), found(time.monotonic())) == ([(0,)], [])
    sender.drop(theirs)
    with pytest.raises(PartDropped):
        found(inf)

"""The port between agents."""

import asyncio
from dataclasses import replace
from random import Random

import pytest

from meshcoord_agent.snapshots.buffers import Extent
from meshcoord_agent.snapshots.parts import PartDropped
from meshcoord_agent.snapshots.peers.connection import Connection, connect, connections_for
from meshcoord_agent.snapshots.peers.sending import Sender
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.snapshots import PartId, PeerReply, PeerRequest, Put, SnapshotId
from tests.agent.snapshots.support import contents, host, listening
from tests.support.harness import PATIENCE

DATA = Random(0).randbytes(20 * 2**20)


def part_id(number):
    return PartId(SnapshotId(0, 0, number, number), 0, 1)


def offer(size, uses_tls=False, **wrong):
    """What a new listener answers to a copy of this size."""

    async def run():
        listener = listening(PartStore(lambda _: None), uses_tls)
        try:
            async with connect(replace(listener.endpoint, **wrong)) as connection:
                await connection.send(PeerRequest(Put(part_id(1), (size,))))
                return await connection.receive(PeerReply)
        finally:
            await listener.close()

    return asyncio.run(run())


@pytest.mark.parametrize("uses_tls", [False, True])
def test_only_those_with_the_secret_get_an_answer(uses_tls):
    assert offer(8, uses_tls).wants_bytes
    with pytest.raises(ConnectionError, match="doesn't have this run's secret"):
        offer(8, uses_tls, secret=b"another run's")


def test_a_listener_with_another_certificate_is_sent_nothing():
    with pytest.raises(ConnectionError, match="isn't the one that the coordinator named"):
        offer(8, uses_tls=True, certificate=bytes(32))


def test_a_copy_that_is_larger_than_memory_is_refused():
    assert offer(2**63) == PeerReply("it lacks the memory", lacks_memory=True)


def between(ours, theirs, story):
    async def run():
        listener = listening(theirs)
        async with Sender(ours, listener.endpoint, gives_way=True) as sender:
            await asyncio.wait_for(story(sender, listener.endpoint), PATIENCE)
        await listener.close()

    asyncio.run(run())


def test_a_large_copy_is_accepted_before_any_of_its_memory_is_taken():
    (ours, _), theirs = host(0, []), PartStore(print)

    async def story(_, endpoint):
        async with connect(endpoint) as connection:
            assert (await connection.ask(PeerRequest(Put(part_id(1), (2**28,) * 2)))).wants_bytes
        buffers = theirs.ledger.parts[part_id(1)].buffers.values()
        assert [buffer.unallocated for buffer in buffers] == [2**28] * 2

    between(ours, theirs, story)


def test_unlike_parts_go_on_several_connections_ahead_of_their_checksums(monkeypatch):
    (ours, first), (theirs, _) = host(0, [DATA], [DATA[5:]]), host(1, [b"other"])
    _, second = host(0, [DATA[1:]], [DATA[2:]], number=2, store=ours)
    second.is_whole, used, send_spans = False, [], Connection.send_spans

    async def noting(connection, *arguments):
        await send_spans(connection, *arguments)
        used.append(connection)
        theirs.state.changed()

    async def story(sender, _):
        await sender.put(first)
        monkeypatch.setattr(Connection, "send_spans", noting)
        putting = asyncio.create_task(sender.put(second))
        await theirs.state.until(lambda: len(set(used)) == connections_for(second.size) > 1)
        copy = theirs.ledger.parts[second.id]
        assert (contents(copy) == contents(second), copy.is_whole) == (True, False)
        second.is_whole = True
        ours.state.changed()
        await putting
        assert (copy.is_whole, copy.blocks) == (True, second.blocks)

    between(ours, theirs, story)


def test_a_copy_that_is_given_up_is_never_whole_and_leaves_its_memory_to_the_next():
    (ours, first), theirs = host(0, [DATA]), PartStore(print)
    _, second = host(0, [DATA[::-1]], number=2, store=ours)

    async def story(sender, _):
        answers = iter([True] * 10)
        with pytest.raises(PartDropped):
            await sender.put(first, is_wanted=lambda: next(answers, False))
        [buffer] = theirs.ledger.parts[first.id].buffers.values()
        assert not theirs.ledger.whole()
        await sender.put(second)
        [copy] = theirs.ledger.parts.values()
        assert (copy.buffers, contents(copy) == contents(second)) == ({0: buffer}, True)

    between(ours, theirs, story)


def test_a_copy_that_lacks_some_bytes_is_refused():
    (ours, part), theirs = host(0, [DATA]), PartStore(print)

    async def story(_, endpoint):
        async with connect(endpoint) as connection:
            await connection.ask(PeerRequest(Put(part.id, (part.size,))))
            await connection.send_spans(part.id, [(0, Extent(part.buffers[0], 0, 9))], False)
            with pytest.raises(Unavailable):
                await connection.ask(PeerRequest(part.manifest))
        assert not theirs.ledger.whole()

    between(ours, theirs, story)


@pytest.mark.faults
def test_half_a_million_tensors_are_copied():
    (ours, part), theirs = host(0, *[[b"x"] * 60_000] * 8), PartStore(print)
    between(ours, theirs, lambda sender, _: sender.put(part))
    assert [copy.blocks for copy in theirs.ledger.whole()] == [part.blocks]

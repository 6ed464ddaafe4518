"""The port between agents."""

import asyncio
from dataclasses import replace

import pytest

from meshcoord_agent.snapshots.connection import connect
from meshcoord_agent.snapshots.listener import Listener
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_protocol.snapshots import (
    Blocks,
    Manifest,
    PartId,
    PeerReply,
    PeerRequest,
    SnapshotId,
)


def part_id(number):
    return PartId(SnapshotId(0, 0, number, number), 0, 1)


def offer(size, uses_tls=False, **wrong):
    """What a new listener answers to a copy of this size."""

    async def run():
        listener = Listener(PartStore(lambda _: None), "127.0.0.1", 0, uses_tls)
        try:
            async with connect(replace(listener.endpoint, **wrong)) as connection:
                await connection.send(PeerRequest(Manifest(part_id(1), (Blocks((size,), (0,)),))))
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
    assert offer(2**63) == PeerReply("it lacks the memory")

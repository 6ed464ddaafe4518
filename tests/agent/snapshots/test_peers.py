"""The port between agents, and how often copies are made."""

import asyncio
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import pytest

from meshcoord_agent.snapshots import retention
from meshcoord_agent.snapshots.connection import connect
from meshcoord_agent.snapshots.copying import stride_for
from meshcoord_agent.snapshots.listener import Listener
from meshcoord_agent.snapshots.parts import Origin, Part
from meshcoord_agent.snapshots.store import Store
from meshcoord_protocol.snapshots import (
    Blocks,
    Manifest,
    PartId,
    PeerReply,
    PeerRequest,
    SnapshotId,
)


def part_id(number):
    return PartId(SnapshotId(0, number, number), 0, 1)


def offer(size, uses_tls=False, **wrong):
    """What a new listener answers to a copy of this size."""

    async def run():
        listener = Listener(Store(lambda _: None), "127.0.0.1", 0, uses_tls)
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


@pytest.mark.parametrize(
    ("seconds", "before", "after"),
    [
        ([9, 9, 0.5, 0.5, 0.5], 1, 1),
        ([3] * 4, 1, 1),
        ([3] * 5, 1, 4),
        ([1.9] * 5, 4, 4),
        ([0.5] * 5, 8, 1),
    ],
)
def test_the_stride_follows_the_usual_copy(seconds, before, after):
    assert stride_for([SimpleNamespace(seconds=deque(seconds))], 1.0, before) == after


@pytest.mark.parametrize(("stride", "kept"), [(1, [9, 10, 11]), (4, [4, 8, 10, 11])])
def test_a_host_keeps_its_newest_parts_and_the_last_two_that_all_hosts_copy(stride, kept):
    parts = []
    for number in range(1, 12):
        if len(parts) == retention.most_own(stride):
            parts.remove(retention.own_by_worth(parts, 0, None)[0])
        is_for_copy = number % stride == 0
        parts.append(Part(part_id(number), Origin.OWN, 1, written={0}, is_for_copy=is_for_copy))
    assert [part.id.snapshot.number for part in parts] == kept

"""Which parts a host keeps, and how often it copies them."""

import pytest

from meshcoord_agent.core.snapshots.ledger import Ledger
from meshcoord_agent.core.snapshots.parts import Origin, PartRecord
from meshcoord_agent.core.snapshots.stride import stride_for
from meshcoord_protocol.snapshots import PartId, SnapshotId


def take(ledger, *numbers, is_short=False):
    for number in numbers:
        for part in ledger.replaced_by_own(is_short):
            ledger.remove(part)
        key = PartId(SnapshotId(*ledger.attempt, number, number), 0, 2)
        part = PartRecord(key, Origin.OWN, 1, is_whole=True, written={0})
        part.is_for_copy = number % ledger.stride == 0
        ledger.add(part)


def receive(ledger, *numbers):
    for number in numbers:
        key = PartId(SnapshotId(*ledger.attempt, number, number), 1, 2)
        for part in ledger.replaced_by_copy(key, is_short=False):
            ledger.remove(part)
        ledger.add(PartRecord(key, Origin.COPY, 1, is_whole=True))


def held(ledger, origin=Origin.OWN):
    return [part.id.snapshot.number for part in ledger.whole() if part.origin is origin]


@pytest.mark.parametrize(("stride", "kept"), [(1, [9, 10, 11]), (4, [4, 8, 10, 11])])
def test_a_host_keeps_its_newest_parts_and_the_last_two_that_all_hosts_copy(stride, kept):
    ledger = Ledger()
    ledger.stride = stride
    take(ledger, *range(1, 12))
    assert held(ledger) == kept


def test_retained_parts_stay_until_they_are_released_and_then_the_usual_number_do():
    ledger = Ledger()
    take(ledger, 1, 2, 3), receive(ledger, 1, 2, 3)
    for number in range(4, 9):
        ledger.retain()
        take(ledger, number), receive(ledger, number)
    assert (held(ledger), held(ledger, Origin.COPY)) == ([1, 2, 3, 6, 7, 8], [2, 3, 7, 8])
    ledger.release()
    take(ledger, 9), receive(ledger, 9)
    assert (held(ledger), held(ledger, Origin.COPY)) == ([7, 8, 9], [8, 9])


def test_a_snapshot_that_was_passed_over_gives_way_before_older_ones():
    ledger = Ledger()
    take(ledger, 1, 2, 3)
    ledger.attempt, ledger.restored = (1, 1), SnapshotId(0, 0, 2, 2)
    take(ledger, 3)
    assert [(key.snapshot.generation, key.snapshot.step) for key in ledger.parts] == [
        (0, 1),
        (0, 2),
        (1, 3),
    ]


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
    assert stride_for([seconds], 1.0, before) == after

"""Which parts a host keeps."""

import pytest

from meshcoord_agent.core.snapshots.ledger import Ledger
from meshcoord_agent.core.snapshots.parts import Origin, PartRecord
from meshcoord_protocol.snapshots import PartId, SnapshotId

LARGE = 2**30


def snapshot(ledger, number):
    return SnapshotId(*ledger.attempt, number, number)


def take(ledger, *numbers, size=1):
    for number in numbers:
        for part in ledger.replaced_by_own(is_short=False):
            ledger.remove(part)
        key = PartId(snapshot(ledger, number), 0, 2)
        ledger.add(PartRecord(key, Origin.OWN, 1, {0: size}, is_whole=True, written={0}))


def receive(ledger, *numbers):
    for number in numbers:
        key = PartId(snapshot(ledger, number), 1, 2)
        for part in ledger.replaced_by_copy(key, snapshot(ledger, number - 1), is_short=False):
            ledger.remove(part)
        ledger.add(PartRecord(key, Origin.COPY, 1, is_whole=True))


def held(ledger, origin=Origin.OWN):
    return [part.id.snapshot.number for part in ledger.whole() if part.origin is origin]


@pytest.mark.parametrize(("size", "kept"), [(1, [2, 4, 10, 11]), (LARGE, [2, 4, 11])])
def test_a_host_keeps_the_settled_part_the_target_and_its_newest(size, kept):
    ledger = Ledger()
    ledger.gets_copies, ledger.settled, ledger.target = True, snapshot(ledger, 2), 4
    take(ledger, *range(1, 12), size=size)
    assert held(ledger) == kept


def test_a_slot_that_a_slow_copy_took_is_given_up_once_copies_have_kept_up_for_a_while():
    ledger, counts = Ledger(), []
    ledger.gets_copies, ledger.settled, ledger.target = True, snapshot(ledger, 1), 2
    take(ledger, 1, 2, 3, size=LARGE)
    for number in range(4, 14):
        ledger.settled, ledger.target = snapshot(ledger, number - 1), number
        take(ledger, number, size=LARGE)
        counts.append(len(held(ledger)))
    assert counts == [3] * 8 + [2] * 2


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

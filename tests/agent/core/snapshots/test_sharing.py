import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcoord_agent.core.snapshots.sharing import Sharing
from meshcoord_protocol.snapshots import Share, Turn

KEYS = (0, 1, 2)


class Host:
    def __init__(self):
        self.expected, self.unshared = {}, set()

    def snapshot(self, contents, together=False):
        """Each rank's writers, or None if the snapshot is dropped."""
        sharing = Sharing(self.expected, self.unshared)
        shares = {
            rank: Share(1, Turn(1, 1), KEYS, tuple(its), (9, 9, 9))
            for rank, its in contents.items()
        }
        writers = {}
        for rank in shares:
            for arrived in shares if together else [rank]:
                sharing.offer(arrived, shares[arrived])
            writers[rank] = sharing.answer(rank).writers
        settled = sharing.settle()
        self.expected = settled or {}
        return None if settled is None else writers


def test_the_first_to_come_writes_all_and_then_the_work_is_spread():
    host, same = Host(), dict.fromkeys((2, 0, 1), (7, 8, 9))
    assert set(host.snapshot(same).values()) == {(2, 2, 2)}
    assert set(host.snapshot(same).values()) == {(0, 1, 2)}


@pytest.mark.parametrize("together", [False, True])
def test_pieces_that_come_to_differ_cost_one_snapshot_if_their_writer_is_late(together):
    host, same, apart = Host(), {1: (7, 8, 9), 0: (7, 8, 9)}, {1: (6, 8, 9), 0: (7, 8, 9)}
    kept = [host.snapshot(each, together) is not None for each in (same, apart, same, apart)]
    assert kept == [True, together, True, True]


ROWS = st.tuples(*[st.integers(0, 1)] * len(KEYS))


@given(
    st.lists(st.tuples(st.permutations(range(3)), st.tuples(ROWS, ROWS, ROWS)), max_size=6),
    st.booleans(),
)
def test_in_a_snapshot_that_is_kept_each_piece_was_written_by_a_rank_that_had_it(
    snapshots, together
):
    host = Host()
    for order, contents in snapshots:
        writers = host.snapshot({rank: contents[rank] for rank in order}, together) or {}
        for rank, its in writers.items():
            for key, writer in enumerate(its):
                assert (contents[writer][key], writers[writer][key]) == (
                    contents[rank][key],
                    writer,
                )

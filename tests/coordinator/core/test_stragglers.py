"""Which ranks are named as slow, on the pure core."""

from dataclasses import replace

import pytest

from meshcoord_coordinator.core.inputs import Received
from meshcoord_coordinator.views.status import summary
from meshcoord_protocol.stalls import Workload, Workloads
from tests.support.fake_cluster import Cluster


def work(own, step=0.2, **more):
    return replace(Workload((), step, own, own, waits=2), **more)


def named(cluster, *workloads):
    for host in cluster.planned:
        its_own = tuple(replace(workloads[rank], ranks=(rank,)) for rank in cluster.ranks(host))
        cluster.apply(Received(host, Workloads(cluster.record.generation, its_own)))
    cluster.wait(1)
    return summary(cluster.job, cluster.now).stragglers


@pytest.fixture
def cluster():
    cluster = Cluster(max_restarts=1)
    cluster.join("a", "b")
    return cluster


EVEN = work(0.1)
# A stage of a pipeline sends to the next rank, or to the one before, or to both.
FIRST, MIDDLE, LAST = ({"partners": partners} for partners in ((1,), (-1, 1), (-1,)))


@pytest.mark.parametrize(
    ("workloads", "slow"),
    [
        ([EVEN, EVEN, work(0.12), EVEN], [2]),
        ([EVEN, EVEN, work(0.13), work(0.15)], [3, 2]),
        ([EVEN, work(0.108), work(0.095), EVEN], []),
        # One rank that is quick makes no stragglers of the rest.
        ([work(0.05), EVEN, EVEN, EVEN], []),
        # It is slow in only half of its steps.
        ([EVEN, EVEN, work(0.13, own_quartile=0.1), EVEN], []),
        # It is slow in few steps, but by much. Or all are, and one host has yet to say so.
        (
            [
                *[work(0.1, mean_step=0.25, mean_own=0.1)] * 3,
                work(0.1, mean_step=0.25, mean_own=0.15),
            ],
            [3],
        ),
        (
            [
                *[work(0.1, mean_step=0.25, mean_own=0.1)] * 3,
                work(0.1, mean_step=0.3, mean_own=0.15),
            ],
            [],
        ),
        # The job hardly notices.
        ([work(0.004), work(0.004), work(0.008), work(0.004)], []),
        # The whole job has slowed, and one host has yet to say so.
        ([EVEN, EVEN, work(0.15, step=0.3), work(0.15, step=0.3)], []),
        ([EVEN, EVEN, EVEN, work(0.15, waits=9)], []),
        ([work(0.1, **FIRST), work(0.1, **MIDDLE), work(0.15, **MIDDLE), work(0.2, **LAST)], []),
        ([work(0.1, **FIRST), work(0.2, **LAST), work(0.15, **FIRST), work(0.2, **LAST)], [2]),
    ],
)
def test_a_rank_is_slow_only_beside_peers_in_its_role(cluster, workloads, slow):
    assert [straggler.rank for straggler in named(cluster, *workloads)] == slow


@pytest.mark.parametrize(
    ("parts", "where"),
    [
        ({"loading": 0.04}, ", mostly in loading data"),
        ({"backward": 0.035}, ", mostly in the backward pass"),
        ({"backward": 0.02}, ""),
    ],
)
def test_it_says_by_how_much_and_where_if_that_can_be_told(cluster, parts, where):
    [straggler] = named(cluster, EVEN, EVEN, EVEN, work(0.14, **parts))
    assert (straggler.host, straggler.ratio) == ("b", 1.4)
    assert straggler.message == (
        f"rank 3 on host b is 40% slower than its 3 peers{where}: its own work takes 140 ms a "
        "step, against 100 ms"
    )


def test_a_straggler_makes_one_event_and_is_forgotten_with_its_generation(cluster):
    owns = (0.15, 0.11, 0.1, 0.11, 0.15)
    assert [len(named(cluster, work(own), EVEN, EVEN, EVEN)) for own in owns] == [1, 1, 0, 0, 1]
    assert cluster.events.count("straggler") == 1
    cluster.fail("a")
    assert summary(cluster.job, cluster.now).stragglers == ()


def test_hosts_of_another_role_are_no_peers():
    cluster = Cluster()
    cluster.join("a"), cluster.join("b", role="learner")
    assert named(cluster, EVEN, EVEN, work(0.15), work(0.15)) == ()

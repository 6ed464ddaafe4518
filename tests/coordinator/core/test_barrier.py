import pytest

from meshcoord_coordinator.core.inputs import Received
from meshcoord_protocol.agent import Arrival, BarrierResult, BarrierStatus
from tests.support.fake_cluster import Cluster


@pytest.fixture
def cluster():
    cluster = Cluster()
    cluster.join("a", "b")
    return cluster


def arrive(cluster, host, *ranks, name="x", expired=False, ended=0, passed=0, exited=(), gen=0):
    arrivals = (Arrival(name, ranks, expired),) if ranks else ()
    cluster.apply(Received(host, BarrierStatus(gen, ended, passed, arrivals, exited)))


def results(cluster, host):
    return [order for order in cluster.orders[host] if isinstance(order, BarrierResult)]


def test_it_opens_for_the_last_rank_and_repeats_do_not_count(cluster):
    for _ in range(2):
        arrive(cluster, "a", 0, 1)
    arrive(cluster, "b", 2)
    assert not results(cluster, "a")
    arrive(cluster, "b", 2, 3)
    assert results(cluster, "a") == results(cluster, "b") == [BarrierResult(0, 1, 1)]


def test_a_timeout_names_the_missing_ranks_to_every_host(cluster):
    arrive(cluster, "b", 2)
    arrive(cluster, "a", 0, 1, expired=True)
    [failure] = results(cluster, "b")[0].failures
    assert (failure.message, failure.missing) == ("barrier 'x' was not reached by rank 3.", (3,))


def test_ranks_at_different_barriers_are_told_at_once(cluster):
    arrive(cluster, "a", 0, 1, name="load")
    arrive(cluster, "b", 2, 3, name="save")
    load, _save = results(cluster, "a")[0].failures
    assert load.message.endswith("Waiting at another barrier: ranks 2-3 at 'save'.")


def test_no_one_waits_for_a_rank_that_has_exited(cluster):
    arrive(cluster, "b", exited=(3,))
    arrive(cluster, "a", 0, 1)
    assert "Already exited: rank 3" in results(cluster, "a")[0].failures[0].message


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_host_that_the_last_coordinator_never_told_is_released(cluster, order):
    cluster.replace_coordinator()
    news = {
        "a": {"ranks": (), "ended": 5, "passed": 5},
        "b": {"ranks": (2, 3), "ended": 4, "passed": 4},
    }
    for host in order:
        cluster.join(host)
        arrive(cluster, host, *news[host].pop("ranks"), **news[host])
    assert results(cluster, "b")[-1] == BarrierResult(0, ended=5, passed=5)


def test_arrivals_from_another_generation_are_ignored(cluster):
    arrive(cluster, "a", 0, 1)
    arrive(cluster, "b", 2, 3, gen=7)
    assert not results(cluster, "a")


def test_a_host_that_missed_an_exchange_gets_its_payloads_from_the_next_coordinator(cluster):
    for host, ranks, payload in (("a", (0, 1), b"1"), ("b", (2, 3), b"")):
        arrival = Arrival("x", ranks, payload=payload, store_as="seed" if payload else "")
        assert not cluster.job.values
        cluster.apply(Received(host, BarrierStatus(0, 0, 0, (arrival,))))
    [result] = results(cluster, "a")
    assert cluster.job.values == {"seed": b"1"}

    cluster.replace_coordinator()
    cluster.orders.clear()
    cluster.join("a", "b")
    arrive(cluster, "b", 2, 3)
    cluster.apply(Received("a", BarrierStatus(0, 1, 1, variants=result.variants)))
    assert results(cluster, "b") == [result]

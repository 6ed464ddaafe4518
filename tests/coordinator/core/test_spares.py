"""Lost hosts, the spares that replace them, and hosts that are set aside, on the pure core."""

import pytest

from meshcoord_protocol.agent import Health, Stage, Wait
from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.job import Accelerator, Phase
from tests.support.fake_cluster import HOST_TIMEOUT, Cluster, running, states


def gpu(name, **more):
    return {"devices": 1, "accelerators": (Accelerator(0, name, **more),)}


def test_each_lost_host_gets_the_spare_that_is_closest_to_it():
    cluster = Cluster(nnodes=3)
    places = {"a": "y/1", "b": "z/1", "c": "z/2", "d": "x/1", "e": "z/2", "f": "z/3"}
    for host, place in places.items():
        cluster.join(host, topology=place)
    cluster.disconnect("b")
    cluster.lose("c")
    # e is the nearest to b too, but it shares a rack with c.
    assert (cluster.planned, cluster.record.generation) == ("afe", 1)


def test_an_nvlink_domain_is_closer_than_a_rack():
    cluster = Cluster(nnodes=1)
    cluster.join("a", topology="r1", **gpu("a", domain="one"))
    cluster.join("b", topology="r1", **gpu("b", domain="two"))
    cluster.join("c", topology="r2", **gpu("c", domain="one"))
    cluster.lose("a")
    assert cluster.planned == "c"


def test_expected_spares_are_awaited_so_that_the_tightest_set_is_chosen():
    cluster = Cluster(spares=1)
    cluster.join("a", topology="r1"), cluster.join("b", topology="r2")
    assert cluster.record.phase is Phase.WAITING
    cluster.join("c", topology="r1")
    assert cluster.planned == "ac"


def test_a_spare_that_never_comes_holds_the_job_up_only_briefly():
    assert running("ab", spares=1).planned == "ab"


def test_a_closed_stream_and_a_failed_worker_mean_a_dead_host_in_either_order():
    for closed_first in (True, False):
        cluster = running("abc")
        cluster.slow = {"b"}
        if closed_first:
            cluster.disconnect("b", silent_for=None)
            assert cluster.record.phase is Phase.RUNNING
        cluster.fail("a", lost_peer=True)
        cluster.disconnect("b", silent_for=None)
        assert (cluster.planned, cluster.record.restarts) == ("ac", 0)
        assert cluster.record.verdict.cause.kind is FailureKind.HOST_LOST


@pytest.mark.parametrize("silent_first", [True, False])
def test_silence_and_workers_that_have_lost_a_peer_mean_a_dead_host_in_either_order(silent_first):
    cluster = running("abcde", nnodes=3)
    cluster.slow = {"b", "c"}
    if silent_first:
        cluster.disconnect("b", silent_for=3)
    cluster.fail("a", lost_peer=True)
    cluster.disconnect("b", silent_for=3)
    cluster.disconnect("c", silent_for=3)
    assert (cluster.planned, cluster.record.restarts) == ("ade", 0)
    assert str(cluster.record.verdict.cause).startswith("host b was lost: no contact for 3 s, and")


@pytest.mark.parametrize("doubt", ["a new term", "another cause", "a mended network", "no spare"])
def test_any_other_absent_host_keeps_its_time_even_if_a_worker_fails(doubt):
    cluster = running("ab" if doubt == "no spare" else "abc")
    cluster.disconnect("b")
    if doubt == "a new term":
        cluster.replace_coordinator()
        cluster.join("a", "c")
    elif doubt == "a mended network":
        cluster.disconnect("a"), cluster.disconnect("c")
        cluster.join("a", "c")
    cluster.fail("a", lost_peer=doubt != "another cause")
    cluster.wait(HOST_TIMEOUT - 1)
    assert "b" in cluster.job.hosts
    cluster.wait(1)
    assert "b" not in cluster.job.hosts


def test_time_spent_silent_counts_towards_the_timeout():
    cluster = running("abcd")
    cluster.disconnect("c", silent_for=None)
    cluster.disconnect("b", silent_for=4)
    cluster.wait(HOST_TIMEOUT - 4)
    assert cluster.planned == "ad"
    assert cluster.record.verdict.timings.detecting == HOST_TIMEOUT


def test_a_host_that_comes_back_too_late_is_a_spare():
    cluster = running("abc")
    cluster.lose("b")
    cluster.join("b")
    assert "waits as a spare" in cluster.orders["b"][-1].reason


def test_a_host_that_is_the_cause_again_is_set_aside_and_remains_a_last_resort():
    cluster = running("abc", max_restarts=9)
    cluster.fail("b")
    assert cluster.planned == "ab"
    cluster.fail("b")
    assert (cluster.planned, states(cluster)["b"]) == ("ac", "set_aside")
    assert "cause of 2 recent failures" in cluster.last("b", Wait).reason
    cluster.join("d")
    cluster.lose("a")
    assert cluster.planned == "dc"
    cluster.lose("d")
    assert cluster.planned == "bc"


def test_without_a_spare_no_host_is_set_aside():
    cluster = running("ab", max_restarts=9)
    for _ in range(4):
        cluster.fail("b")
    assert (cluster.planned, cluster.record.generation) == ("ab", 4)


def test_an_unhealthy_host_is_passed_over_at_the_start_or_at_the_next_restart():
    cluster = Cluster(max_restarts=1)
    cluster.join("a", **gpu("a", fault="ECC"))
    for host in "bcd":
        cluster.join(host, **gpu(host))
    assert cluster.planned == "bc"
    cluster.report("c", Stage.RUNNING, health=Health((Accelerator(0, "c", fault="ECC"),)))
    cluster.fail("b")
    assert cluster.planned == "bd"


def test_a_job_that_loses_every_host_waits_for_them():
    cluster = running("ab", join_timeout=60)
    cluster.disconnect("a", None), cluster.lose("b")
    cluster.wait(59)
    cluster.join("b", "a")
    assert (cluster.planned, cluster.record.phase) == ("ab", Phase.RUNNING)
    cluster.disconnect("a", None), cluster.lose("b")
    cluster.wait(60)
    assert "gave up after 60 s" in cluster.record.outcome.message


def test_a_blip_of_one_host_is_not_confirmed_by_the_death_of_another():
    cluster = running("abcde", nnodes=3)
    cluster.slow = {"c"}
    cluster.disconnect("b", silent_for=None)
    cluster.fail("a", lost_peer=True)
    cluster.disconnect("c", silent_for=3)
    assert ("b" in cluster.job.hosts, "c" in cluster.job.hosts) == (False, True)

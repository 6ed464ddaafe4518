"""Spares, elasticity and draining, on the pure core."""

import pytest

from meshcoord_coordinator.core.inputs import DrainRequested, StopRequested
from meshcoord_coordinator.views.status import host_views
from meshcoord_protocol.agent import Halt, Stage, Urgency, Wait
from meshcoord_protocol.errors import NotFound, UsageError
from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.job import Accelerator, Outcome, Phase
from tests.coordinator.cluster import HOST_TIMEOUT, Cluster

LAST_CALL = 3


def running(hosts, **spec):
    cluster = Cluster(**spec)
    cluster.join(*hosts)
    cluster.wait(LAST_CALL)
    assert cluster.record.phase is Phase.RUNNING
    return cluster


def gpu(name, **more):
    return {"devices": 1, "accelerators": (Accelerator(0, name, **more),)}


def states(cluster):
    return {host.id: host.state.value for host in host_views(cluster.job)}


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


@pytest.mark.parametrize("new_term", [False, True])
def test_any_other_absent_host_keeps_its_time_even_if_a_worker_fails(new_term):
    cluster = running("abc")
    cluster.disconnect("b", silent_for=None if new_term else 0)
    if new_term:
        cluster.replace_coordinator()
        cluster.join("a", "c")
    cluster.fail("a", lost_peer=True)
    cluster.wait(HOST_TIMEOUT - 1)
    assert cluster.planned == "ab"
    cluster.wait(1)
    assert cluster.planned == "ac"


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
    cluster.report("c", Stage.RUNNING, unhealthy=(Accelerator(0, "c", fault="ECC"),))
    cluster.fail("b")
    assert cluster.planned == "bd"


def test_a_job_shrinks_by_moving_one_host_and_grows_by_moving_none():
    cluster = running("abcd", nnodes=4, min_nodes=2)
    cluster.lose("b")
    assert (cluster.planned, str(cluster.job.plan.mesh)) == ("adc", "dp=6")
    cluster.join("b")
    cluster.wait(LAST_CALL)
    assert (cluster.planned, cluster.record.restarts) == ("adcb", 0)


def test_only_sizes_that_the_mesh_allows_are_used():
    cluster = running("abcd", nnodes=6, min_nodes=1, mesh="dp=-1,tp=4")
    cluster.join("e")
    cluster.wait(100)
    assert (cluster.planned, cluster.record.generation) == ("abcd", 0)
    assert "a size that its mesh allows" in cluster.last("e", Wait).reason
    cluster.lose("e"), cluster.lose("d")
    assert (cluster.planned, states(cluster)["c"]) == ("ab", "spare")
    cluster.lose("c"), cluster.lose("b")
    assert "needs a multiple of 4 devices" in cluster.last("a", Wait).reason


def test_unequal_hosts_shrink_too():
    cluster = Cluster(nnodes=3, min_nodes=2)
    for host, devices in zip("abc", (4, 2, 1), strict=True):
        cluster.join(host, devices=devices)
    cluster.lose("a")
    assert (cluster.planned, str(cluster.job.plan.mesh)) == ("cb", "dp=3")


def test_joins_that_come_close_together_cause_one_graceful_restart():
    cluster = running("a", nnodes=8, min_nodes=1)
    for host in "bcd":
        cluster.join(host)
        cluster.wait(LAST_CALL - 1)
    cluster.wait(100)
    assert (cluster.planned, cluster.record.generation) == ("abcd", 1)
    assert cluster.last("a", Halt).urgency is Urgency.GRACEFUL


def test_a_trickle_of_joins_cannot_put_off_the_start_for_ever():
    cluster = Cluster(nnodes=100, min_nodes=1)
    for number in range(16):
        cluster.join(f"n{number}")
        cluster.wait(2)
    assert cluster.record.phase is Phase.RUNNING


def test_an_elastic_job_needs_an_axis_to_adapt():
    with pytest.raises(UsageError, match="Give one axis the size -1"):
        Cluster(nnodes=4, min_nodes=2, mesh="dp=8").join("a")


@pytest.mark.parametrize(("steps", "stop_at"), [((7, 9), 10), ((0, 1), 2), ((0, 0), 0)])
def test_the_step_to_stop_at_is_one_that_no_rank_has_made(steps, stop_at):
    cluster = running("ab")
    cluster.slow = {"a", "b"}
    cluster.apply(StopRequested())
    cluster.report("a", Stage.RUNNING, held_at=steps[0])
    assert cluster.last("a", Halt).stop_at is None
    cluster.report("b", Stage.RUNNING, held_at=steps[1])
    cluster.replace_coordinator()
    cluster.join("a")
    assert cluster.last("a", Halt).stop_at == cluster.last("b", Halt).stop_at == stop_at


def test_a_drained_host_is_replaced_and_sent_away_even_if_it_misses_the_news():
    cluster = running("abc")
    cluster.slow = {"b"}
    cluster.apply(DrainRequested("b"))
    assert (states(cluster)["b"], cluster.last("a", Halt).urgency) == ("draining", Urgency.GRACEFUL)
    cluster.report("b", Stage.HALTED)
    assert (cluster.planned, cluster.record.restarts, cluster.record.verdict) == ("ac", 0, None)
    cluster.orders.clear()
    cluster.join("b")
    assert (cluster.last("b", Outcome).exit_code, "b" in cluster.job.hosts) == (3, False)
    cluster.join("b", agent="after its repair")
    assert states(cluster)["b"] == "spare"


def test_draining_a_spare_restarts_nothing_and_the_last_host_stops_the_job():
    cluster = running(["node1", "node2"], nnodes=1)
    with pytest.raises(NotFound, match="Did you mean node2"):
        cluster.apply(DrainRequested("nod2"))
    cluster.apply(DrainRequested("node2"))
    assert (cluster.record.generation, cluster.last("node2", Outcome).exit_code) == (0, 3)
    cluster.apply(DrainRequested("node1"))
    assert cluster.record.phase is Phase.STOPPED


def test_workers_that_finish_before_they_see_a_stop_have_finished():
    cluster = running("abc")
    cluster.slow = {"a", "b"}
    cluster.apply(DrainRequested("b"))
    for host in "ab":
        cluster.report(host, Stage.HALTED, finished=True)
    assert cluster.record.phase is Phase.SUCCEEDED


def test_a_job_that_loses_every_host_waits_for_them():
    cluster = running("ab", join_timeout=60)
    cluster.disconnect("a"), cluster.lose("b")
    cluster.wait(59)
    cluster.join("b", "a")
    assert (cluster.planned, cluster.record.phase) == ("ab", Phase.RUNNING)
    cluster.disconnect("a"), cluster.lose("b")
    cluster.wait(60)
    assert "gave up after 60 s" in cluster.record.outcome.message


@pytest.mark.parametrize("why", ["drain", "preemption"])
def test_a_save_that_fails_gets_the_verdict_and_spends_no_restart(why):
    cluster = running("abc")
    cluster.slow = {"a", "b"}
    if why == "drain":
        cluster.apply(DrainRequested("b"))
    else:
        cluster.report("b", Stage.RUNNING, leaving=True)
    cluster.fail("a", FailureKind.EXCEPTION)
    for host in "ba":
        cluster.report(host, Stage.HALTED)
    assert (cluster.planned, cluster.record.restarts) == ("ac", 0)
    assert cluster.record.verdict.cause.rank == 0

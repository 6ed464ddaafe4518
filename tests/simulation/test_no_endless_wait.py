"""No job waits or loops for ever."""

from itertools import pairwise

import pytest

from meshcoord_coordinator.core.inputs import DrainRequested, RestartRequested, StopRequested
from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.job import Layout, Phase
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.worker import Script


def when_started(cluster, generation):
    cluster.run_until(lambda: cluster.record.generation >= generation, seconds=5000)
    cluster.run_until(lambda: cluster.record.phase is Phase.STARTING, seconds=5000)
    return cluster.clock.now


def test_a_host_with_unkillable_workers_is_given_up_and_is_a_spare_once_they_have_gone():
    cluster = SimulatedCluster(Script(ignores_sigterm=True), nnodes=2, spares=1)
    a, b, c = cluster.start("a", "b", "c")
    b.seconds_to_kill = 100
    a.workers[0].fail("ValueError: bad batch")
    cluster.run_until(lambda: c.workers, seconds=60)
    assert "25 s after SIGKILL" in str(cluster.record.verdict)
    assert "ValueError: bad batch" in str(cluster.record.verdict)
    cluster.run_until(lambda: "b waits as a spare" in b.said[-1])


@pytest.mark.parametrize("asked", [DrainRequested("b"), StopRequested(now=True)])
def test_unkillable_workers_hold_up_neither_an_operator_nor_their_agent(asked):
    cluster = SimulatedCluster(Script(ignores_sigterm=True), nnodes=2)
    _, b = cluster.start("a", "b")
    b.workers[0].is_stuck, b.seconds_to_kill = True, 10_000
    cluster.coordinator.apply(asked)
    cluster.run_until(lambda: not b.is_alive, seconds=60)
    assert "after SIGKILL" in str(cluster.record.verdict)


def test_recycled_streams_leave_the_hang_timeout_on():
    cluster = SimulatedCluster(nnodes=2)
    hosts = cluster.start("a", "b")
    hosts[0].workers[0].is_stuck = True
    for _ in range(4):
        cluster.clock.run(4)
        for host in cluster.living_hosts:
            host.recycle_stream()
    assert cluster.record.verdict.cause.kind is FailureKind.HANG


def test_five_free_restarts_without_progress_fail_the_job_with_no_pause():
    cluster = SimulatedCluster(Script(always="sigterm", resumes=False), nnodes=1)
    cluster.add_host("a")
    outcome = cluster.finish()
    # The first generation's steps were new.
    assert (outcome.phase, cluster.record.generation) == (Phase.FAILED, 5)
    assert "5 generations in a row that ended with no progress" in outcome.message
    assert cluster.clock.now < 15


def test_free_restarts_with_progress_and_restarts_on_request_never_run_out():
    cluster = SimulatedCluster(Script(always="sigterm"), nnodes=1)
    cluster.add_host("a")
    when_started(cluster, 20)
    cluster = SimulatedCluster(Script(resumes=False), nnodes=1)
    cluster.start("a")
    for generation in range(1, 20):
        cluster.coordinator.apply(RestartRequested(Layout()))
        cluster.run_until_training(generation)


def test_failures_without_progress_back_off_and_those_with_it_do_not():
    def pauses(resumes):
        script = Script(always="raise", resumes=resumes)
        cluster = SimulatedCluster(script, nnodes=1, max_restarts=9)
        cluster.add_host("a")
        starts = [when_started(cluster, generation) for generation in range(7)]
        return [round(later - earlier, -1) for earlier, later in pairwise(starts)]

    assert pauses(resumes=False) == [0, 10, 20, 40, 60, 60]
    assert pauses(resumes=True) == [0] * 6


def test_an_operator_can_cut_a_back_off_short():
    cluster = SimulatedCluster(Script(always="raise", resumes=False), nnodes=1, max_restarts=9)
    a = cluster.add_host("a")
    cluster.run_until(lambda: a.said and "waiting 10 s before generation 2" in a.said[-1])
    cluster.coordinator.apply(RestartRequested(Layout()))
    assert cluster.record.phase is Phase.STARTING


def test_a_restart_window_forgets_old_failures_across_a_failover_and_not_recent_ones():
    cluster = SimulatedCluster(nnodes=1, max_restarts=1, restart_window=100)
    [a] = cluster.start("a")
    for generation in (1, 2, 3):
        cluster.clock.run(60)
        cluster.replace_coordinator()
        cluster.clock.run(60)
        a.workers[0].fail("ValueError: bad")
        cluster.run_until_training(generation)
    a.workers[0].fail("ValueError: bad")
    assert "after 1 restart in 100 s" in cluster.finish().message


def test_a_host_that_keeps_dying_is_kept_out_for_longer_each_time():
    cluster = SimulatedCluster(nnodes=2, min_nodes=1)
    _, b = cluster.start("a", "b")
    waits = []
    for generation in range(1, 9, 2):
        b.kill()
        cluster.run_until_training(generation)
        began, b = cluster.clock.now, cluster.add_host("b")
        cluster.run_until_training(generation + 1)
        waits.append(cluster.clock.now - began)
    assert [round(wait / 15) for wait in waits] == [0, 1, 2, 4]


def raise_whenever_it_runs(cluster, host, until, after=0):
    while cluster.clock.now < until and not cluster.record.outcome:
        if cluster.clock.run(100, until=lambda: host.workers and not host.workers[0].is_stuck):
            cluster.clock.run(after)
            host.workers[0].fail("OSError: no such dataset")


def test_an_elastic_job_goes_on_without_a_newcomer_whose_worker_always_raises():
    cluster = SimulatedCluster(nnodes=3, min_nodes=2)
    cluster.start("a", "b")
    raise_whenever_it_runs(cluster, bad := cluster.add_host("c"), until=2500)
    assert (cluster.record.phase, cluster.record.restarts) == (Phase.RUNNING, 0)
    # It was tried again after 10 and 20 minutes.
    assert cluster.record.blamed == ("c",) * 3
    assert "c is set aside" in bad.said[-1]


def test_an_elastic_job_goes_on_without_a_first_host_whose_worker_always_raises():
    cluster = SimulatedCluster(nnodes=3, min_nodes=2, max_restarts=2)
    _, _, bad = cluster.start("a", "b", "c")
    raise_whenever_it_runs(cluster, bad, until=1000)
    assert (cluster.record.phase, list(cluster.coordinator.job.plan.host_ranks)) == (
        Phase.RUNNING,
        ["a", "b"],
    )


def test_a_late_bug_in_an_elastic_job_spends_its_restarts():
    cluster = SimulatedCluster(nnodes=2, min_nodes=1, max_restarts=3)
    a, _ = cluster.start("a", "b", devices=1)
    raise_whenever_it_runs(cluster, a, until=5000, after=700)
    assert (cluster.record.phase, cluster.record.generation) == (Phase.FAILED, 3)


def test_a_hang_is_not_declared_while_tcp_recovers_from_an_outage():
    cluster = SimulatedCluster(nnodes=2, join_timeout=60)
    a, b = cluster.start("a", "b")
    for worker in (*a.workers, *b.workers):
        worker.is_stuck = True
    b.cut_off(20)
    cluster.clock.run(45)
    assert not cluster.record.verdict
    cluster.run_until(lambda: cluster.record.verdict, seconds=10)

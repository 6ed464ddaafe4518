"""Trouble in the control plane ends no healthy worker."""

import pytest

from meshcoord_agent.core.events import GenerationBroke
from meshcoord_coordinator.core.inputs import DrainRequested, RestartRequested
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.job import Layout, Phase
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.worker import Script

PROXY_IS_DOWN = Unavailable("the proxy has no upstream.")


def pids(cluster):
    return {worker.pid for host in cluster.living_hosts for worker in host.workers}


@pytest.mark.parametrize("error", [None, PROXY_IS_DOWN], ids=["silent", "by a proxy"])
@pytest.mark.parametrize("seconds", [2.9, 12, 1000])
def test_a_cut_off_coordinator_ends_no_worker_even_if_a_spare_is_first_back(seconds, error):
    cluster = SimulatedCluster(nnodes=2, min_nodes=1, spares=1, join_timeout=seconds + 5)
    a, b, spare = cluster.start("a", "b", "c")
    before = pids(cluster)
    spare.cut_off(seconds, error), a.cut_off(seconds + 1, error), b.cut_off(seconds + 2, error)
    cluster.clock.run(seconds + 20)
    assert (pids(cluster), cluster.record.generation) == (before, 0)


def test_a_cut_off_coordinator_outlasts_the_join_timeout():
    cluster = SimulatedCluster(nnodes=2)
    cluster.start("a", "b")
    cluster.cut_off_coordinator(10 * cluster.spec.join_timeout)
    cluster.clock.run(11 * cluster.spec.join_timeout)
    assert (cluster.finish().phase, cluster.record.generation) == (Phase.SUCCEEDED, 0)


def test_a_silent_host_is_kept_until_another_could_take_over():
    cluster = SimulatedCluster(nnodes=2)
    _, b = cluster.start("a", "b")
    b.cut_off(12)
    cluster.clock.run(20)
    assert cluster.record.generation == 0
    b.kill(closes_stream=False)
    cluster.clock.run(6)
    assert cluster.record.phase is Phase.RUNNING
    cluster.add_host("c")
    cluster.clock.run(1)
    assert cluster.record.generation == 1


def test_a_silent_host_is_given_up_after_one_join_timeout_with_no_step():
    cluster = SimulatedCluster(nnodes=2)
    _, b = cluster.start("a", "b")
    b.cut_off(3 * cluster.spec.join_timeout)
    cluster.clock.run(4 * cluster.spec.join_timeout)
    assert cluster.record.generation == 0
    b.kill(closes_stream=False)
    cluster.run_until(lambda: cluster.record.outcome, seconds=cluster.spec.join_timeout + 5)
    assert "1 host to replace b" in cluster.record.outcome.message


def restore_after_two_restarts(*names, **spec):
    cluster = SimulatedCluster(Script(decides=True), nnodes=2, max_restarts=5, **spec)
    hosts = [cluster.add_host(name) for name in names]
    cluster.run_until(lambda: cluster.record.phase is Phase.STARTING)
    cluster.coordinator.take_backup()
    cluster.run_until_training()
    hosts[0].workers[0].fail("ValueError: bad")
    cluster.run_until_training(generation=1)
    cluster.coordinator.apply(DrainRequested("b") if spec else RestartRequested(Layout()))
    cluster.run_until_training(generation=2)
    return cluster, hosts


def test_a_restored_store_catches_up_with_a_plan_that_it_never_knew():
    cluster, (a, _, _) = restore_after_two_restarts("a", "b", "c", spares=1)
    before, job = pids(cluster), cluster.coordinator.job
    cluster.replace_coordinator(from_backup=True)
    cluster.clock.run(20)
    restored = cluster.coordinator.job
    assert (pids(cluster), restored.plan, restored.values) == (before, job.plan, job.values)
    assert (restored.record.generation, restored.record.restarts) == (2, 1)
    a.workers[0].fail("ValueError: bad")
    cluster.run_until_training(generation=3)


def test_a_restored_store_that_misses_a_host_still_never_goes_back():
    cluster, (_, b) = restore_after_two_restarts("a", "b")
    cluster.replace_coordinator(from_backup=True)
    b.kill()
    cluster.clock.run(8)
    c = cluster.add_host("c")
    cluster.run_until(lambda: c.workers and c.workers[0].counter.calls)
    assert c.processes.generation > 2


@pytest.mark.parametrize(("seconds", "is_cut"), [(3, False), (60, True)])
def test_a_running_sigterm_handler_gets_the_shutdown_timeout_after_a_failure(seconds, is_cut):
    cluster = SimulatedCluster(Script(handler_seconds=seconds), nnodes=2, max_restarts=1)
    a, _ = cluster.start("a", "b", devices=1)
    cluster.hosts[1].handle(GenerationBroke("the keeper process died"))
    a.workers[0].lose_peer = lambda: None  # It is in no collective.
    cluster.run_until_training(generation=1)
    assert any("cutting the SIGTERM handler of rank 0" in line for line in a.said) == is_cut
    assert 3 < cluster.record.verdict.timings.stopping < 4.5


def test_a_failure_while_a_proxy_is_down_is_not_blamed_on_the_host_that_is_last_back():
    cluster = SimulatedCluster(nnodes=2, max_restarts=1)
    a, b = cluster.start("a", "b")
    a.cut_off(5, PROXY_IS_DOWN), b.cut_off(6, PROXY_IS_DOWN)
    a.workers[0].fail("ValueError: bad")
    cluster.run_until_training(generation=1)
    assert "raised ValueError: bad" in str(cluster.record.verdict)


@pytest.mark.parametrize(("away", "cause"), [(0.5, "raised ValueError"), (60, "connection closed")])
def test_a_failure_waits_a_moment_for_a_host_whose_stream_a_proxy_has_closed(away, cause):
    cluster = SimulatedCluster(nnodes=2, max_restarts=1)
    a, b, _ = cluster.start("a", "b", "spare")
    a.cut_off(away, PROXY_IS_DOWN)
    a.workers[0].fail("ValueError: bad"), b.workers[0].fail("DistNetworkError: lost a peer")
    cluster.run_until_training(generation=1)
    assert cause in str(cluster.record.verdict)

"""Faults whose handling takes both cores, each as one short story."""

from meshcoord_coordinator.core.inputs import RestartRequested
from meshcoord_protocol.job import Layout, Phase
from meshcoord_protocol.mesh import Mesh
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.worker import Script


def test_a_larger_spare_gets_no_running_host_refused_after_a_failover():
    cluster = SimulatedCluster(nnodes=2)
    cluster.start("n2", "n3", devices=4, devices_are_detected=True)
    cluster.add_host("n1", devices=8, devices_are_detected=True)
    cluster.clock.run(1)
    cluster.replace_coordinator()
    cluster.clock.run(10)
    newcomer = cluster.add_host("n4", devices=4, devices_are_detected=True)
    small = cluster.add_host("n5", devices=3, devices_are_detected=True)
    cluster.clock.run(1)
    assert newcomer.is_alive
    assert "shows 3 devices, but n2 shows 4" in str(small.ending)
    assert (cluster.finish().phase, cluster.record.generation) == (Phase.SUCCEEDED, 0)


def test_strict_outlasts_its_host_and_a_failover_while_the_job_waits():
    cluster = SimulatedCluster(nnodes=2)
    cluster.add_host("a")
    [b] = cluster.start("b", strict=True)
    b.kill()
    cluster.run_until(lambda: cluster.record.phase is Phase.WAITING)
    cluster.replace_coordinator()
    odd = cluster.add_host("c", torch="2.9")
    cluster.clock.run(2)
    assert "--strict is set" in str(odd.ending)


def test_an_elastic_job_still_shrinks_and_grows_after_a_restart_with_a_fixed_mesh():
    cluster = SimulatedCluster(nnodes=2, min_nodes=1)
    _, b = cluster.start("a", "b", devices=4)
    cluster.coordinator.apply(RestartRequested(Layout(mesh=Mesh.parse("tp=2,dp=4"))))
    assert "taken as tp=2,dp=-1" in cluster.coordinator.events[-1].message
    cluster.run_until_training(generation=1)
    b.kill()
    cluster.run_until_training(generation=2)
    assert str(cluster.coordinator.job.plan.mesh) == "tp=2,dp=2"
    cluster.add_host("c", devices=4)
    cluster.run_until_training(generation=3)
    assert str(cluster.coordinator.job.plan.mesh) == "tp=2,dp=4"


def test_a_host_lost_between_prepare_and_start_comes_back_in_another_slot():
    cluster = SimulatedCluster(nnodes=2, spares=1)
    a, b, _ = map(cluster.add_host, "abc")
    cluster.run_until(lambda: a.rendezvous)
    a.cut_off(6)
    cluster.run_until_training(generation=1)
    cluster.run_until(lambda: "a" in cluster.coordinator.job.hosts)
    b.kill()
    cluster.run_until_training(generation=2)
    assert a.processes.assignment.host_rank == 1


def test_a_host_whose_fault_has_cleared_is_used_before_one_that_is_set_aside():
    cluster = SimulatedCluster(nnodes=1)
    [a] = cluster.start("a")
    b, c = (cluster.add_host(name, gpu_fault="ECC errors") for name in "bc")
    c.gpu_fault = ""
    cluster.clock.run(61)
    assert "c waits as a spare" in c.said[-1]
    assert "b is set aside" in b.said[-1]
    a.kill()
    cluster.run_until_training(generation=1)
    assert c.workers


def test_a_lost_peer_hidden_by_an_exit_handler_is_still_a_restart():
    cluster = SimulatedCluster(Script(True, always_exits_with_0=True), nnodes=2, max_restarts=1)
    _, b = cluster.start("a", "b")
    b.workers[0].fail("DistNetworkError: lost a peer")
    cluster.run_until_training(generation=1)
    assert cluster.finish().phase is Phase.SUCCEEDED


def test_a_lost_host_whose_id_was_taken_ends_its_old_workers():
    cluster = SimulatedCluster(nnodes=2)
    _, old = cluster.start("a", "b")
    old.cut_off(10)
    cluster.clock.run(2)
    cluster.add_host("b")
    cluster.run_until(lambda: not old.is_alive)
    assert "host id b is held" in str(old.ending)
    assert not old.workers


def test_a_spare_does_not_report_its_old_failure_as_the_jobs():
    cluster = SimulatedCluster(nnodes=2, spares=1, max_restarts=2)
    _, b, _ = cluster.start("a", "b", "c")
    for generation in (1, 2):
        b.workers[0].fail("ValueError: bad")
        cluster.run_until_training(generation)
    cluster.replace_coordinator(after=100)
    cluster.run_until(lambda: not b.is_alive)
    assert "can't reach a coordinator" in str(b.ending)

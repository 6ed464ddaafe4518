"""Draining, and stopping all ranks at one step, on the pure core."""

import pytest

from meshcoord_coordinator.core.inputs import DrainRequested, StopRequested
from meshcoord_protocol.agent import Halt, Stage, Urgency
from meshcoord_protocol.errors import NotFound
from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.job import Outcome, Phase
from tests.support.fake_cluster import running, states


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


def test_a_drained_hosts_empty_slot_is_not_lost_unless_its_successor_is():
    cluster = running("ab")
    cluster.apply(DrainRequested("b"))
    assert states(cluster)["b"] == "drained"
    cluster.join("b", agent="after its repair")
    cluster.lose("b")
    assert states(cluster)["b"] == "lost"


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

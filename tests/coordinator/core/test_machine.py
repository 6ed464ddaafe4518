from dataclasses import replace

import pytest

from meshcoord_common.reports.status_json import describe
from meshcoord_coordinator.core.inputs import RestartRequested, StopRequested
from meshcoord_coordinator.views.status import host_views, summary
from meshcoord_protocol.agent import Halt, Stage, Start, Urgency, Wait
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.job import (
    Layout,
    Mode,
    Outcome,
    Phase,
    Report,
    Runtime,
    TpuPlace,
    Trait,
    Worker,
)
from tests.support.fake_cluster import HOST_TIMEOUT, Cluster


def running(**spec):
    cluster = Cluster(**spec)
    cluster.join("a", "b")
    assert cluster.record.phase is Phase.RUNNING
    return cluster


def test_a_job_starts_when_its_last_host_joins():
    cluster = Cluster(nnodes=3)
    cluster.join("c", "a")
    cluster.wait(1)
    assert cluster.last("c", Wait).reason == "waiting for 1 more host: 2 of 3 joined (c, a)"
    cluster.join("b")
    assert [cluster.ranks(host) for host in "abc"] == [[0, 1], [2, 3], [4, 5]]


def test_a_burst_of_joins_costs_each_host_a_few_messages():
    cluster = Cluster(nnodes=500)
    for number in range(500):
        cluster.join(f"node{number}")
        cluster.wait(0.01)
    assert cluster.record.phase is Phase.RUNNING
    assert max(map(len, cluster.orders.values())) < 15


def test_a_host_that_finishes_early_waits_for_the_others_without_limit():
    cluster = running()
    cluster.report("a", Stage.FINISHED)
    cluster.wait(10**7)
    assert cluster.record.phase is Phase.RUNNING
    cluster.report("b", Stage.FINISHED)
    assert cluster.last("a", Outcome).exit_code == cluster.last("b", Outcome).exit_code == 0


def test_the_next_generation_waits_until_every_host_has_halted():
    cluster = running(max_restarts=1)
    cluster.slow = {"a"}
    cluster.fail("b")
    assert (cluster.record.phase, cluster.record.generation) == (Phase.RESTARTING, 0)
    cluster.report("a", Stage.HALTED)
    after = cluster.last("b", Start).assignment
    assert (after.generation, after.restarts, after.rendezvous.port) == (1, 1, 5001)


def test_restarts_are_counted_for_the_job_and_not_for_each_host():
    cluster = running(max_restarts=1)
    cluster.fail("a")
    cluster.fail("b", code=7)
    assert cluster.last("a", Outcome).exit_code == 7
    assert "after 1 restart" in cluster.record.outcome.message


def test_the_cause_beats_a_victim_that_was_heard_first():
    cluster = running()
    cluster.slow = {"a", "b"}
    cluster.fail("a", FailureKind.EXCEPTION, lost_peer=True)
    assert cluster.last("b", Halt).urgency is Urgency.PATIENT
    cluster.fail("b", code=7)
    assert cluster.last("a", Halt).urgency is Urgency.PROMPT
    for host in "ab":
        cluster.report(host, Stage.HALTED)
    assert (cluster.record.verdict.cause.host, cluster.record.outcome.exit_code) == ("b", 7)


def test_news_of_an_old_generation_is_ignored():
    cluster = running(max_restarts=5)
    cluster.fail("a")
    cluster.fail("b", generation=0)
    for host in "ab":
        cluster.report(host, Stage.FINISHED, generation=0)
    assert (cluster.record.phase, cluster.record.generation) == (Phase.RUNNING, 1)


def test_a_broken_stream_costs_nothing_if_the_host_comes_back():
    cluster = running()
    cluster.disconnect("b")
    cluster.wait(HOST_TIMEOUT - 1)
    cluster.join("b")
    cluster.wait(1000)
    assert (cluster.record.phase, cluster.record.generation) == (Phase.RUNNING, 0)


def test_a_spare_inherits_a_lost_hosts_ranks_and_no_restart_is_spent():
    cluster = running()
    cluster.join("c")
    cluster.lose("a")
    assert (cluster.ranks("c"), cluster.ranks("b")) == ([0, 1], [2, 3])
    assert (cluster.record.generation, cluster.record.restarts) == (1, 0)


def test_a_job_gives_up_on_a_replacement_and_says_for_whom():
    cluster = running(join_timeout=60)
    cluster.lose("b")
    cluster.join("small", devices=1)
    cluster.wait(60)
    assert cluster.last("a", Outcome).exit_code == 1
    assert "to replace b with 2 devices" in cluster.record.outcome.message


def test_a_host_that_goes_after_finishing_restarts_nothing():
    cluster = running()
    cluster.report("b", Stage.FINISHED)
    cluster.lose("b")
    cluster.join("b", agent="another")
    assert "spare" in cluster.orders["b"][-1].reason
    cluster.report("a", Stage.FINISHED)
    assert (cluster.record.phase, cluster.record.generation) == (Phase.SUCCEEDED, 0)


def test_a_new_coordinator_knows_who_has_finished():
    cluster = running()
    cluster.report("b", Stage.FINISHED)
    cluster.replace_coordinator()
    cluster.join("a")
    cluster.wait(HOST_TIMEOUT)
    cluster.report("a", Stage.FINISHED)
    assert (cluster.record.phase, cluster.record.generation) == (Phase.SUCCEEDED, 0)


def test_a_signalled_agent_gives_its_peers_time_to_save():
    cluster = running()
    cluster.slow = {"a", "b"}
    cluster.report("b", Stage.RUNNING, leaving=True)
    assert cluster.last("a", Halt).urgency is Urgency.GRACEFUL
    cluster.fail("a", lost_peer=True)
    cluster.report("b", Stage.HALTED, leaving=True)
    cluster.report("a", Stage.HALTED)
    assert cluster.record.phase is Phase.WAITING


def test_a_job_ends_with_its_last_host():
    cluster = Cluster()
    cluster.join("a")
    cluster.report("a", Stage.IDLE, leaving=True)
    assert cluster.record.outcome == Outcome(
        Phase.STOPPED, 3, "every host left before it had started"
    )


def test_stop_is_graceful_until_it_is_hurried_and_beats_a_restart():
    cluster = running(max_restarts=1)
    cluster.slow = {"b"}
    cluster.apply(StopRequested())
    assert cluster.last("b", Halt).urgency is Urgency.GRACEFUL
    cluster.fail("b")
    cluster.slow = set()
    cluster.apply(StopRequested(now=True))
    assert cluster.last("b", Halt).urgency is Urgency.NOW
    assert cluster.last("a", Outcome).exit_code == 3


def test_a_new_coordinator_repeats_the_same_assignments():
    cluster = running()
    before = cluster.last("b", Start)
    cluster.wait(1000)
    cluster.replace_coordinator()
    cluster.wait(HOST_TIMEOUT - 1)
    cluster.orders.clear()
    cluster.join("b", "a")
    assert cluster.orders["b"] == [before]


def test_a_new_coordinator_finishes_a_restart_and_counts_it_once():
    cluster = running(max_restarts=3)
    cluster.slow = {"a"}
    cluster.fail("b")
    cluster.replace_coordinator()
    cluster.slow = set()
    cluster.join("a", "b")
    record = cluster.record
    assert (record.phase, record.generation, record.restarts) == (Phase.RUNNING, 1, 1)
    assert record.verdict.cause.host == "b"


def test_a_remote_host_is_never_given_a_loopback_address():
    cluster = Cluster()
    cluster.join("a", address="127.0.0.1", coordinator_address="127.0.0.1")
    cluster.join("b", address="10.0.0.2", coordinator_address="10.0.0.1")
    assert cluster.last("b", Start).assignment.rendezvous.address == "10.0.0.1"
    assert cluster.last("a", Start).assignment.address == "10.0.0.1"


def test_a_planned_restart_changes_the_layout_and_spends_nothing():
    cluster = running(runtime=Runtime.JAX)
    cluster.slow = {"b"}
    cluster.apply(RestartRequested(Layout.parse("spmd", "x=-1,y=2")))
    cluster.fail("b")
    cluster.replace_coordinator()
    cluster.slow = set()
    cluster.join("a", "b")
    after = cluster.last("b", Start).assignment
    assert (after.generation, after.restarts, str(after.mesh)) == (1, 0, "x=2,y=2")
    assert (after.mode, after.world_size, cluster.ranks("b")) == (Mode.SPMD, 2, [1])

    cluster.report("a", Stage.RUNNING, restart=Layout(Mode.PER_DEVICE))
    assert (str(cluster.job.plan.mesh), cluster.ranks("b")) == ("x=2,y=2", [2, 3])


@pytest.mark.parametrize(
    ("mode", "mesh", "complaint"),
    [("spmd", None, "one process for each device"), (None, "dp=3", "needs 3 devices")],
)
def test_a_restart_that_could_not_work_is_refused_and_changes_nothing(mode, mesh, complaint):
    cluster = running()
    before = cluster.record
    with pytest.raises(UsageError, match=complaint):
        cluster.apply(RestartRequested(Layout.parse(mode, mesh)))
    assert cluster.record == before


def test_status_shows_the_coordinates_that_the_hardware_gave():
    cluster = running(mesh="dp=2,tp=2", runtime=Runtime.JAX, mode=Mode.SPMD)
    report = Report(Runtime.JAX, "tpu", 1.0, (), cluster.job.plan.mesh, positions=(0, 2))
    cluster.report("a", Stage.RUNNING, workers=(Worker(0, 123, report),))
    status = describe(replace(summary(cluster.job, 0), hosts=tuple(host_views(cluster.job))))
    coords = [device["coords"] for device in status["ranks"][0]["devices"]]
    assert coords == [{"dp": 0, "tp": 0}, {"dp": 1, "tp": 0}]


def test_tpu_hosts_keep_the_platforms_order_and_a_slice_is_replaced_whole():
    cluster = Cluster(nnodes=4, runtime=Runtime.JAX, mode=Mode.SPMD)

    def join(name, slice_name, slice_index, worker_id):
        cluster.join(name, tpu=TpuPlace(slice_name, slice_index, worker_id, hosts=2))

    join("a", "second", 1, 1), join("b", "second", 1, 0), join("c", "first", 0, 1)
    join("x", "spare", 0, 0)
    assert "a slice only works whole" in cluster.last("x", Wait).reason
    join("d", "first", 0, 0)
    assert [slot.host for slot in cluster.job.plan.slots] == ["d", "c", "b", "a"]
    cluster.lose("d")
    assert cluster.record.phase is Phase.WAITING
    join("y", "spare", 0, 1)
    assert [slot.host for slot in cluster.job.plan.slots] == ["x", "y", "b", "a"]


def test_a_status_that_leaves_out_its_workers_keeps_the_last_ones():
    cluster = Cluster()
    cluster.join("a", "b")
    cluster.report("a", Stage.RUNNING, workers=(), same_workers=True, overdue=None)
    assert len(cluster.job.host_progress.workers["a"]) == 2


def test_a_restart_looks_at_the_hosts_again_only_if_one_has_changed():
    cluster = running(max_restarts=2, restart_backoff=0)
    cluster.fail("a")
    facts = cluster.job.facts
    cluster.fail("b")
    assert (cluster.record.generation, cluster.job.facts is facts) == (2, True)

    plan = cluster.job.plan
    cluster.disconnect("b")
    cluster.join("b", agent="new", traits=(Trait("torch", "1.0"),))
    assert cluster.job.plan is plan
    assert cluster.last("a", Start).warnings == ("torch differs: 1.0 on b, but none on a",)


def test_the_words_that_a_join_costs_do_not_grow_with_the_job():
    cluster = Cluster(nnodes=2000)
    for number in range(1999):
        cluster.join(f"node{number}")
        cluster.wait(0.005)
    assert sum(map(len, cluster.orders.values())) < 2000
    cluster.wait(60)
    assert "1999 of 2000 joined" in cluster.last("node1998", Wait).reason

"""How a job is shown, from the pure core."""

from dataclasses import replace

import pytest

from meshcoord_common.reports.advice import advice
from meshcoord_common.reports.status_json import describe
from meshcoord_coordinator.cli import render
from meshcoord_coordinator.core.inputs import Received
from meshcoord_coordinator.views.mesh_grid import cells
from meshcoord_coordinator.views.status import host_views, summary
from meshcoord_protocol.agent import Arrival, BarrierStatus
from meshcoord_protocol.job import Mode, Progress, Runtime
from tests.support.fake_cluster import Cluster


def status_of(cluster):
    hosts = tuple(host_views(cluster.job, with_ranks=False))
    whole = replace(summary(cluster.job, cluster.now), hosts=hosts)
    return describe(whole, with_ranks=False)


def test_4096_hosts_fit_on_a_few_lines_with_the_exceptions_first(capsys):
    cluster = Cluster(nnodes=4096)
    cluster.join(*(f"node{number:04}" for number in range(1, 4101)), devices=8)
    cluster.disconnect("node0513")
    render.show(render.job_summary(status_of(cluster)))
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[-3:]] == [
        "hosts 1 unreachable: node0513",
        "4095 started: node[0001-0512,0514-4096]",
        "4 spare: node[4097-4100]",
    ]


@pytest.mark.parametrize(
    ("rate", "quiet", "is_stuck"),
    [(2, 29, False), (2, 31, True), (0.01, 900, False), (0.01, 1001, True)],
)
def test_a_job_that_has_stopped_making_steps_is_pointed_out(rate, quiet, is_stuck):
    cluster = Cluster()
    cluster.join("a", "b")
    cluster.wait(100)
    cluster.apply(Received("a", Progress(0, 7, rate)))
    cluster.wait(quiet)
    status = status_of(cluster)
    assert status["progress"]["seconds_ago"] == quiet
    assert ("coordinator stacks job" in status["advice"]) == is_stuck
    assert status["progress"]["steps_per_second"] == (0 if is_stuck else rate)


def test_the_grid_has_every_devices_rank_and_state():
    cluster = Cluster(nnodes=3, max_restarts=1)
    cluster.join("a", "b", "c")
    cluster.slow = {"a", "b"}
    cluster.fail("a", lost_peer=True)
    cluster.fail("b")
    states = ["victim", "stopping", "failed", "stopping", "stopped", "stopped"]
    assert [(cell.position, cell.owner.state) for cell in cells(cluster.job)] == list(
        enumerate(states)
    )

    spmd = Cluster(runtime=Runtime.JAX, mode=Mode.SPMD)
    spmd.join("a", "b")
    assert [cell.owner.rank for cell in cells(spmd.job)] == [0, 0, 1, 1]


def test_a_running_job_says_whom_a_barrier_or_a_broken_stream_is_waiting_for():
    cluster = Cluster(nnodes=3)
    cluster.join("n1", "n2", "n3")
    for host, ranks in (("n1", (0, 1)), ("n2", (2,))):
        cluster.apply(Received(host, BarrierStatus(0, 0, 0, (Arrival("saved", ranks),))))
    assert status_of(cluster)["reason"] == "waiting at barrier 'saved' for ranks 3-5 on n[2-3]"
    cluster.disconnect("n3")
    assert status_of(cluster)["reason"] == "waiting up to 10 s for n3 to be in contact again"


@pytest.mark.parametrize(("age", "words"), [(29, ""), (31, "no step yet"), (3600, "no step yet")])
def test_a_first_step_that_does_not_come_is_pointed_out(age, words):
    cluster = Cluster()
    cluster.join("a", "b")
    told = advice(replace(summary(cluster.job, 0), step_age=age))
    assert (words in told, bool(told)) == (True, bool(words))

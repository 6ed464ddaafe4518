"""A run's history, and what its restarts are said to have cost."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from meshcoord_common.reports.status_json import describe
from meshcoord_common.reports.verdict_text import explain
from meshcoord_coordinator.core.inputs import Received, RestartRequested, StopRequested
from meshcoord_coordinator.jobs import timeline
from meshcoord_coordinator.jobs.metrics_hooks import MetricsHooks
from meshcoord_coordinator.views.status import summary
from meshcoord_protocol.agent import Stage
from meshcoord_protocol.job import Layout, Progress, Report, Runtime, Worker
from meshcoord_protocol.mesh import Mesh
from tests.support import fake_cluster
from tests.support.fake_cluster import HOST_TIMEOUT, Cluster


class Followed(Cluster):
    """A cluster with a timeline, of which a new coordinator has only what was stored."""

    def __init__(self, monkeypatch, **spec):
        super().__init__(**{"max_restarts": 1000} | spec)
        advance, self.chapters, self.log = fake_cluster.advance, {}, []
        clocks = SimpleNamespace(time=lambda: 1000 + self.now, monotonic=lambda: self.now)
        monkeypatch.setattr(timeline, "time", clocks)
        self.timeline = timeline.Timeline(self.job, [], MetricsHooks())

        def followed(job, *given):
            if self.timeline._job is not job:
                stored = filter(None, self.chapters.values())
                self.timeline = timeline.Timeline(job, stored, MetricsHooks())
            self.chapters |= self.timeline.follow(change := advance(job, *given))
            self.log += [(event.kind, event.message) for event in change.events]
            return change

        monkeypatch.setattr(fake_cluster, "advance", followed)

    @property
    def status(self):
        status = replace(summary(self.job, self.now), time=1000 + self.now)
        status = replace(self.timeline.add_to(status), generations=tuple(self.timeline.chapters))
        return describe(status)

    def train(self, first, last, **more):
        """At a step a second."""
        for step in range(first, last + 1):
            self.wait(1)
            self.apply(Received("a", Progress(self.record.generation, step, 1, **more)))

    def come_through_init(self, mesh="dp=4"):
        report = Report(Runtime.TORCH, "gloo", 0.1, (), Mesh.parse(mesh), ())
        for host in self.job.plan.host_ranks:
            self.report(host, Stage.RUNNING, workers=(Worker(0, 1, report), Worker(1, 2, report)))


@pytest.fixture
def cluster(monkeypatch):
    (cluster := Followed(monkeypatch)).join("a", "b")
    return cluster


def test_each_generation_has_its_ending_and_the_time_that_it_cost(cluster):
    cluster.wait(60)
    cluster.lose("b")
    cluster.wait(5)
    cluster.join("c")
    cluster.fail("a")
    cluster.apply(RestartRequested(Layout()))
    cluster.apply(StopRequested())
    told = cluster.status["generations"]
    assert [(each["ending"], each["seconds_lost"]) for each in told] == [
        ("host_lost", HOST_TIMEOUT + 5),
        ("exit", 0),
        ("planned", 0),
        ("stopped", None),
    ]
    assert told[2]["message"] == "an operator asked"


def test_a_failure_counts_from_when_it_happened_and_not_from_when_it_was_heard(cluster):
    cluster.train(1, 5)
    cluster.wait(38)
    cluster.replace_coordinator()
    cluster.join("a", "b")
    cluster.slow = {"b"}
    cluster._statuses["b", 0] = replace(cluster._statuses["b", 0], failure_age=38)
    cluster.fail("b")
    assert cluster.status["lost"]["seconds"] == 38


@pytest.mark.parametrize("slow", [{"a"}, set()], ids=["in stopping", "in init()"])
def test_time_lost_grows_while_a_restart_is_stuck(cluster, slow):
    cluster.come_through_init()
    cluster.slow = slow
    cluster.fail("b")
    cluster.wait(20)
    assert cluster.status["lost"]["seconds"] == 20


def test_totals_outlast_the_generations_that_are_kept_and_the_coordinator(cluster):
    cluster.train(1, 1)
    for generation in range(150):
        cluster.fail("b")
        cluster.train(2 + 10 * generation, 11 + 10 * generation)
    cluster.replace_coordinator()
    status = cluster.status
    assert (len(status["generations"]), status["lost"]["seconds"]) == (100, 150)
    assert status["lost"]["goodput"] == pytest.approx(0.9)

    # As commit 1b9d22e left a store.
    cluster.chapters = {
        n: each and replace(each, earlier=None) for n, each in cluster.chapters.items()
    }
    cluster.replace_coordinator()
    assert cluster.status["lost"]["text"]["seconds"] == "at least 99 s"


@pytest.mark.parametrize(
    ("is_inferred", "steps", "goodput"),
    [(False, "about 30", "69.0%"), (True, "unknown", "at most 99.0%")],
)
def test_steps_that_are_made_again_count_against_goodput(cluster, is_inferred, steps, goodput):
    cluster.train(1, 80, is_inferred=is_inferred)
    cluster.fail("b")
    cluster.train(51, 71, is_inferred=is_inferred)
    assert cluster.status["lost"]["text"] == {
        "seconds": "1.00 s",
        "steps": steps,
        "goodput": goodput,
    }


def test_steps_lost_count_those_that_no_sample_has_caught(cluster):
    cluster.train(1, 20)
    cluster.slow = {"b"}
    cluster.lose("a")
    cluster.report("b", Stage.HALTED, highest_step=26)
    cluster.join("a", agent="another")
    cluster.train(16, 17, first_step=1)
    assert cluster.status["lost"]["steps"] == 26


def test_a_run_that_fails_before_any_step_has_no_goodput(monkeypatch):
    cluster = Followed(monkeypatch, max_restarts=0)
    cluster.join("a", "b")
    cluster.wait(14)
    cluster.fail("b")
    assert (cluster.status["phase"], cluster.status["lost"]["goodput"]) == ("failed", None)


def test_a_back_off_is_not_taken_for_a_wait_for_hosts(monkeypatch):
    cluster = Followed(monkeypatch, restart_backoff=10)
    cluster.join("a", "b")
    cluster.fail("b"), cluster.fail("b")
    cluster.wait(10)
    assert "time           10.00 s backing off" in explain(cluster.record.verdict)


@pytest.mark.parametrize("slow", [set(), {"a"}])
def test_a_hang_that_an_operator_ends_stays_in_the_history(cluster, slow):
    cluster.train(1, 5)
    cluster.wait(100)
    cluster.slow = slow
    cluster.apply(RestartRequested(Layout(), now=True))
    cluster.report("a", Stage.HALTED, generation=0)
    told = cluster.status["generations"][0]
    assert (told["ending"], told["seconds_lost"]) == ("hang", 100)
    assert told["message"] == "no step for 2 min, until an operator asked"


def test_an_ended_job_keeps_its_mesh_and_last_step_and_has_no_rate(cluster):
    cluster.come_through_init("x=2,y=2")
    cluster.train(1, 7)
    cluster.apply(StopRequested())
    for _ in range(2):
        status = cluster.status
        assert (status["mesh"], status["mesh_is_unknown"]) == ({"x": 2, "y": 2}, False)
        assert (status["progress"]["step"], status["progress"]["steps_per_second"]) == (7, 0)
        cluster.replace_coordinator()
    cluster.chapters[0] = replace(cluster.chapters[0], mesh=None)
    cluster.replace_coordinator()
    assert cluster.status["mesh_is_unknown"]


def test_hosts_that_are_lost_together_are_all_named_with_who_has_their_ranks(monkeypatch):
    cluster = Followed(monkeypatch, nnodes=3)
    cluster.join(*"abc"), cluster.join(*"de")
    cluster.disconnect("b", None), cluster.disconnect("c", None)
    cluster.fail("a", lost_peer=True)
    told = ["b had ranks 2-3, now on d", "c had ranks 4-5, now on e"]
    assert [message for kind, message in cluster.log if kind == "replaced"] == told
    assert all(line in explain(cluster.record.verdict) for line in told)
    assert ("lost", "c: its connection closed; it had ranks 4-5") in cluster.log
    assert cluster.status["generations"][0]["message"].endswith("c went too")


def test_only_an_unbroken_time_of_not_running_counts_for_the_alert(cluster):
    cluster.wait(500)
    assert cluster.timeline.seconds_not_running == 0
    cluster.lose("b")
    cluster.wait(70)
    assert cluster.timeline.seconds_not_running == 70


def test_steps_that_cannot_be_seen_are_not_said_to_be_none(cluster):
    cluster.wait(60)
    cluster.fail("b")
    assert cluster.status["lost"]["steps"] is None


@pytest.mark.parametrize(("stalled", "lost"), [(0, 0), (100, 150)])
def test_a_stop_keeps_the_time_of_a_stall_and_a_save_loses_none(cluster, stalled, lost):
    cluster.train(1, 5)
    cluster.wait(stalled)
    cluster.slow = {"a"}
    cluster.apply(StopRequested())
    cluster.wait(50)
    cluster.report("a", Stage.HALTED)
    status = cluster.status
    assert (status["lost"]["seconds"], status["ended"]) == (lost, 1000 + cluster.now)

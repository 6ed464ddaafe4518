"""Hosts that are pods, whose Kubernetes Job may replace them, or be made again itself."""

from dataclasses import replace

import pytest

from meshcoord_coordinator.core.hosts.relaunch import is_late, supersedes
from meshcoord_coordinator.core.inputs import StopRequested
from meshcoord_protocol.agent import Join, Stage
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.job import Host, Phase, Submission
from tests.support.fake_cluster import HOST_TIMEOUT, Cluster

OURS = Submission("gpt", "default", "first")
AGAIN = replace(OURS, uid="second")


def running(hosts="ab", submission=OURS, **spec):
    cluster = Cluster(submission=submission, **spec)
    for name in hosts:
        cluster.join(name, machine=f"pod-{name}")
    return cluster


def new_pod(cluster, submission=OURS, name="a", machine="a new pod"):
    return Join("job", cluster.spec, Host(name, "new", 2, machine=machine), submission=submission)


def signal(cluster, hosts, stage):
    cluster.slow.update("abc")
    for host in hosts:
        cluster.report(host, stage, leaving=True)


@pytest.mark.parametrize("other", [AGAIN, replace(OURS, namespace="other")])
def test_another_job_of_the_name_waits_for_the_run_and_never_inherits_it(other):
    cluster = running()
    assert not supersedes(cluster.job, new_pod(cluster))
    assert not supersedes(cluster.job, new_pod(cluster, replace(other, name="more-spares")))
    cluster.disconnect("a"), cluster.disconnect("b")
    with pytest.raises(Unavailable, match="has yet to end"):
        supersedes(cluster.job, new_pod(cluster, other))
    cluster.wait(HOST_TIMEOUT)
    assert supersedes(cluster.job, new_pod(cluster, other))
    assert not supersedes(cluster.job, new_pod(cluster))


def test_with_no_uid_a_run_is_over_once_all_its_pods_are_leaving():
    cluster = running(submission=(untold := replace(OURS, uid="")))
    signal(cluster, "a", Stage.RUNNING)
    assert not supersedes(cluster.job, new_pod(cluster, untold))
    signal(cluster, "b", Stage.RUNNING)
    with pytest.raises(Unavailable, match="has yet to end"):
        supersedes(cluster.job, new_pod(cluster, untold))
    assert not supersedes(cluster.job, new_pod(cluster, submission=None))


@pytest.mark.parametrize("phase", [Phase.FAILED, Phase.STOPPED, Phase.SUCCEEDED])
def test_a_new_pod_of_a_job_that_has_ended_gets_no_new_run(phase):
    cluster = running()
    if phase is Phase.FAILED:
        cluster.fail("a")
    elif phase is Phase.STOPPED:
        cluster.apply(StopRequested())
    else:
        cluster.report("a", Stage.FINISHED), cluster.report("b", Stage.FINISHED)
    assert cluster.record.phase is phase
    assert is_late(cluster.job, new_pod(cluster), 5)
    assert not is_late(cluster.job, new_pod(cluster, AGAIN), 5)
    assert not is_late(cluster.job, new_pod(cluster, machine="pod-a"), 5)


def test_a_pod_that_is_the_whole_job_may_be_tried_again():
    (cluster := running("a", nnodes=1)).fail("a")
    assert cluster.record.phase is Phase.FAILED
    assert not is_late(cluster.job, new_pod(cluster), 5)


def test_a_job_that_was_suspended_gets_a_new_run():
    signal(cluster := running(), "ab", Stage.RUNNING)
    signal(cluster, "ab", Stage.HALTED)
    assert cluster.record.phase is Phase.STOPPED
    assert not is_late(cluster.job, new_pod(cluster), 5)


def test_a_pod_is_not_blamed_for_what_befell_the_last_of_its_index():
    cluster = running("abc", max_restarts=5)
    cluster.fail("a")
    assert cluster.record.blamed == ("a",)
    cluster.lose("a")
    assert (cluster.planned, cluster.record.blamed) == ("cb", ())


def test_no_host_is_blamed_for_being_signalled():
    cluster = running("abc", submission=None)
    cluster.report("a", Stage.RUNNING, leaving=True)
    assert (cluster.planned, cluster.record.blamed) == ("cb", ())

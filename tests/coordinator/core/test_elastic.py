"""Jobs that grow and shrink, on the pure core."""

import pytest

from meshcoord_protocol.agent import Halt, Urgency, Wait
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Accelerator, Phase
from tests.support.fake_cluster import LAST_CALL, Cluster, running, states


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


def test_a_host_that_is_set_aside_keeps_its_slot_if_the_only_spare_is_needed_in_another():
    cluster = Cluster(nnodes=3, min_nodes=2)
    for host, devices in zip("abc", (4, 2, 1), strict=True):
        gpus = (Accelerator(0, host, fault="ECC" if host == "a" else ""),)
        cluster.join(host, devices=devices, accelerators=gpus)
    cluster.wait(LAST_CALL)
    cluster.join("d", devices=4)
    cluster.disconnect("b", None), cluster.lose("c")
    assert sorted(cluster.planned) == ["a", "d"]

"""Which hosts a job lets in, on the pure core."""

import pytest

from meshcoord_protocol.agent import Refusal, Wait
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import (
    Outcome,
    Phase,
    Trait,
)
from tests.support.fake_cluster import Cluster


def running(**spec):
    cluster = Cluster(**spec)
    cluster.join("a", "b")
    assert cluster.record.phase is Phase.RUNNING
    return cluster


def test_a_mesh_that_turns_out_not_to_fit_refuses_every_host():
    cluster = Cluster(mesh="dp=3,tp=4")
    cluster.join("a", devices=4)
    assert "needs 12 devices, and hosts all like a would give 8" in cluster.last("a", Wait).reason
    cluster.join("b", devices=4)
    assert cluster.last("a", Outcome).exit_code == cluster.last("b", Outcome).exit_code == 2


def test_a_clash_of_hostnames_gets_a_suffix_that_lasts():
    cluster = Cluster(nnodes=4)
    ids = [cluster.join("vm", agent=agent, explicit=False) for agent in "xyzy"]
    assert ids == ["vm", "vm-2", "vm-3", "vm-2"]


def test_an_explicit_id_is_refused_only_while_its_holder_lives():
    cluster = running()
    with pytest.raises(UsageError, match=r"live agent at 10\.0\.0\.1"):
        cluster.join("b", agent="another")
    cluster.disconnect("b")
    cluster.join("b", agent="another")
    assert (cluster.record.generation, cluster.ranks("b")) == (1, [2, 3])


def test_a_host_that_merely_shows_fewer_devices_is_refused_whenever_it_joined():
    cluster = Cluster()
    cluster.join("early", devices=7, devices_are_detected=True)
    cluster.join("a", devices=8, devices_are_detected=True)
    assert "host early shows 7 devices, but a shows 8" in cluster.last("early", Refusal).message
    with pytest.raises(UsageError, match="host late shows 7 devices"):
        cluster.join("late", devices=7, devices_are_detected=True)
    cluster.join("meant", devices=4)
    assert str(cluster.job.plan.mesh) == "dp=12"


def test_strict_refuses_the_odd_host_even_if_it_joined_first():
    cluster = Cluster(nnodes=3)
    odd, usual = (Trait("torch", "2.9"),), (Trait("torch", "2.13"),)
    cluster.join("a", traits=odd)
    cluster.join("b", "c", traits=usual, strict=True)
    assert "host a isn't like the job's other hosts" in cluster.last("a", Refusal).message
    cluster.join("d", traits=usual)
    assert cluster.record.phase is Phase.RUNNING
    with pytest.raises(UsageError, match="torch differs"):
        cluster.join("e", traits=odd)

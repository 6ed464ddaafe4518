"""Where the coordinator has copies go, and which snapshots it offers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcoord_coordinator.core.inputs import DrainRequested, Received
from meshcoord_coordinator.placement.copy_targets import copy_targets
from meshcoord_protocol.agent import HostStatus, Stage
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.job import Host
from meshcoord_protocol.snapshots import (
    Copying,
    Endpoint,
    HeldPart,
    Holdings,
    PartId,
    RestoreOffer,
    RestoreResult,
    SnapshotId,
)
from tests.support.fake_cluster import running


def at(step):
    return SnapshotId(0, 0, step, step)


def hold(cluster, host, *parts, **more):
    """Each part is a step and a host rank."""
    hosts = cluster.spec.nnodes
    held = tuple(HeldPart(PartId(at(step), rank, hosts), 1) for step, rank in parts)
    endpoint = Endpoint("10.0.0.1", 1, b"secret")
    cluster.apply(Received(host, Holdings(cluster.record.generation, endpoint, held, **more)))
    cluster.wait(0.01)


def offered(cluster, host):
    return [first.snapshot.step for first in cluster.last(host, RestoreOffer).snapshots]


@given(st.lists(st.sampled_from("xyz"), min_size=2, max_size=12), st.integers(1, 3))
def test_each_host_holds_as_many_copies_as_it_sends_and_one_leaves_the_rack(racks, copies):
    hosts = {str(n): Host(str(n), "", 1, topology=f"zone/{rack}") for n, rack in enumerate(racks)}
    targets = copy_targets(list(hosts.values()), [], copies)
    each = min(copies, len(hosts) - 1)
    assert sorted(t for some in targets.values() for t in some) == sorted(list(hosts) * each)
    for name, some in targets.items():
        assert len(set(some) - {name}) == each
        if 2 * racks.count(racks[int(name)]) <= len(racks):
            assert any(hosts[target].topology != hosts[name].topology for target in some)


def test_the_offer_waits_for_every_host_and_has_only_whole_steps():
    cluster, asking = running("ab"), {"restores": 1, "wants_offer": True}
    hold(cluster, "a", (3, 0), (4, 0), (5, 0), (3, 1), **asking)
    assert not any(isinstance(order, RestoreOffer) for order in cluster.orders["a"])
    hold(cluster, "b", (4, 1), **asking)
    assert offered(cluster, "a") == offered(cluster, "b") == [4, 3]
    holders = cluster.last("b", RestoreOffer).holders
    assert {h.peer.host: [p.snapshot.step for p in h.parts] for h in holders} == {
        "a": [3],
        "b": [4],
    }


def test_a_host_is_told_to_copy_what_only_it_will_hold_after_a_restore():
    cluster, asking = running("abc", nnodes=3), {"restores": 1, "wants_offer": True}
    hold(cluster, "a", (3, 0), **asking), hold(cluster, "b", (3, 1), (3, 2), **asking)
    hold(cluster, "c", (3, 1), **asking)
    told = [[key.host_rank for key in cluster.last(host, RestoreOffer).to_copy] for host in "abc"]
    assert told == [[0], [], []]


def test_hosts_are_told_their_neighbours_and_routine_reports_get_no_answer():
    cluster = running("abc", nnodes=3)
    for rank, host in enumerate("abc"):
        hold(cluster, host, (1, rank))
    told = [[peer.host for peer in cluster.last(host, Copying).neighbours] for host in "abc"]
    assert told == [["b", "c"], ["a"], ["a"]]
    sent = len(cluster.orders["a"])
    hold(cluster, "a", (2, 0))
    assert len(cluster.orders["a"]) == sent


def test_holdings_come_with_a_status_unless_that_is_refused():
    cluster, holdings = running("ab"), Holdings(0, parts=(HeldPart(PartId(at(1), 0, 2), 1),))
    with pytest.raises(UsageError, match="speaks for rank 3"):
        cluster.apply(Received("a", HostStatus(0, Stage.RUNNING, quiet=(3,)), holdings))
    assert not cluster.job.snapshots.holdings
    cluster.apply(Received("a", HostStatus(0, Stage.RUNNING), holdings))
    assert cluster.job.snapshots.holdings == {"a": holdings}


def test_two_hosts_that_copy_to_each_other_and_leave_together_hand_over_to_others():
    cluster = running("abcd", nnodes=4, min_nodes=2)
    for rank, host in enumerate("abcd"):
        hold(cluster, host, (1, rank))
    assert [peer.host for peer in cluster.last("a", Copying).peers] == ["c"]
    cluster.slow = set("abcd")
    cluster.apply(DrainRequested("a")), cluster.apply(DrainRequested("c")), cluster.wait(0.01)
    orders = [cluster.last(host, Copying) for host in "ac"]
    assert [(order.hand_over, order.peers[0].host) for order in orders] == [
        (True, "b"),
        (True, "d"),
    ]


@pytest.mark.parametrize(
    ("failure", "steps"),
    [({}, [1]), ({"hardware": True}, [2, 1]), ({"kind": FailureKind.OOM}, [2, 1])],
)
def test_only_the_scripts_failures_count_against_a_snapshot_and_the_count_is_stored(failure, steps):
    cluster = running("a", nnodes=1, max_restarts=9)
    cluster.fail("a")
    for _ in range(2):
        hold(cluster, "a", (1, 0), (2, 0), restores=1, result=RestoreResult(at(2)))
        cluster.fail("a", **failure)
        cluster.replace_coordinator()
        cluster.join("a")
    hold(cluster, "a", (1, 0), (2, 0), restores=1, wants_offer=True)
    assert offered(cluster, "a") == steps

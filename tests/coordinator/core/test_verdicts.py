"""Who is blamed for a failure or a hang, on the pure core."""

import pytest

from meshcoord_agent.core.diagnosis.exits import diagnose
from meshcoord_common.reports.verdict_text import explain
from meshcoord_coordinator.core.failures.verdicts import truncate
from meshcoord_protocol import codec
from meshcoord_protocol.agent import Inspect, Overdue, Stage, Start
from meshcoord_protocol.failure import Activity, Exits, Failure, FailureKind, Frame, Stack, Timings
from meshcoord_protocol.job import Phase
from meshcoord_protocol.rules.failure_priority import likelier_cause
from tests.support.fake_cluster import Cluster

TIMEOUT = 60


def running(hosts="ab", **spec):
    cluster = Cluster(nnodes=len(hosts), hang_timeout=TIMEOUT, **spec)
    cluster.join(*hosts)
    return cluster


def stall(cluster, *ranks):
    """Each rank is (activity, line, steps)."""
    stacks = [
        Stack((rank,), (Frame("t.py", line, "f"),) if line else (), Activity(activity), steps)
        for rank, (activity, line, steps) in enumerate(ranks)
    ]
    cluster.stacks = {"a": tuple(stacks[:2]), "b": tuple(stacks[2:])}
    cluster.report("a", Stage.RUNNING, overdue=Overdue.NEXT_STEP)


def test_a_verdict_sets_the_cause_apart_and_says_where_the_time_went():
    cluster = running("abc", mesh="dp=-1,tp=2", max_restarts=1)
    cluster.slow = {"a", "b", "c"}
    cluster.fail("a", FailureKind.EXCEPTION, lost_peer=True)
    cluster.fail("c", FailureKind.EXIT)
    cluster.fail("b", FailureKind.SIGNAL)
    cluster.wait(0.25)
    for host in "abc":
        cluster.report(host, Stage.HALTED)
    assert explain(cluster.last("c", Start).after).splitlines() == [
        "generation 0 failed: rank 2 on host b was killed by it",
        "  coords         dp=1,tp=0",
        "  victims        rank 0 failed because of it",
        "  also failed    rank 4",
        "  stopped by us  ranks 1, 3, 5",
        "  time           0.25 s to stop the workers",
    ]
    assert cluster.record.verdict.timings == Timings(0, 0.25, 0, 0)


def test_a_rank_that_exits_early_is_the_cause_of_those_that_lose_it():
    cluster = running()
    cluster.report("b", Stage.RUNNING, exits=Exits(clean=(3,)))
    cluster.fail("a", lost_peer=True)
    assert str(cluster.record.verdict).startswith("rank 3 on host b exited with code 0")


def test_where_only_victims_were_seen_the_quiet_ranks_are_suspects():
    cluster = running()
    cluster.report("b", Stage.RUNNING, exits=Exits(victims=(2,)))
    cluster.fail("a", lost_peer=True)
    verdict = cluster.record.verdict
    assert (verdict.suspects.first, verdict.victims.first) == ((1, 3), (0, 2))
    assert cluster.record.blamed == ()


@pytest.mark.parametrize(
    ("lines", "told"),
    [
        # Callers are told if every side then fits, and only as far as they differ.
        ([(5, 4), (6, 4), (8,), (7, 4)], "rank 2 at t.py:8; ranks 0-1, 3 at t.py:4"),
        (
            [(1, 5, 4), (1, 5, 4), (1, 6, 4), (1, 5, 4)],
            "rank 2 at t.py:4 from t.py:6; ranks 0-1, 3 at t.py:4 from t.py:5",
        ),
        (
            [(5, 4), (5, 4), (6, 4), (9,)],
            "rank 2 at t.py:4 from t.py:6; rank 3 at t.py:9; ranks 0-1 at t.py:4 from t.py:5",
        ),
        ([(5, 4)] * 4, "ranks 0-3 at t.py:4"),
        (
            [(), (4,), (8,), (4,)],
            "rank 2 at t.py:8; ranks 1, 3 at t.py:4; no place is shown for rank 0",
        ),
    ],
)
def test_the_sides_of_a_mismatch(lines, told):
    assert mismatch(lines, aborted=2) == told


def test_of_many_sides_the_aborted_ranks_is_shown():
    told = "rank 0 at t.py:1; rank 1 at t.py:2; rank 3 at t.py:4; no place is shown for rank 2"
    assert mismatch([(1,), (2,), (3,), (4,)], aborted=3) == told


def test_callers_are_told_where_nothing_else_differs_though_not_all_fit():
    told = mismatch([(5, 4), (6, 4), (7, 4), (8, 4)], aborted=2)
    assert told.endswith("rank 2 at t.py:4 from t.py:7; no place is shown for rank 3")


def test_of_ranks_at_one_line_those_with_the_fewest_steps_are_named():
    told = "ranks 0-3 at t.py:4, after 2 to 5 steps (fewest: rank 2)"
    assert mismatch([(4,)] * 4, aborted=2, steps=(5, 5, 2, 5)) == told


def test_different_steps_leave_room_for_the_rank_that_is_elsewhere():
    told = (
        "rank 3 at t.py:9, after 6 steps; ranks 0-2 at t.py:4, after 3 to 5 steps (fewest: rank 0)"
    )
    assert mismatch([(4,), (4,), (4,), (9,)], aborted=2, steps=(3, 4, 5, 6)) == told


def mismatch(lines, aborted, steps=(0, 0, 0, 0)):
    """What the verdict says of four ranks at these lines, innermost last."""
    cluster = running()
    places = [
        Stack(
            (rank,), tuple(Frame("t.py", line, "f") for line in its), Activity.EXITED, steps[rank]
        )
        for rank, its in enumerate(lines)
    ]
    cluster.slow = {"a", "b"}
    failure = Failure(0, FailureKind.SIGNAL, "b", aborted, "it", 134, is_mismatch=True)
    of_b = Exits(failed=(2, 3), places=tuple(places[2:]))
    cluster.report("b", Stage.HALTED, failure=failure, exits=of_b)
    cluster.report("a", Stage.HALTED, exits=Exits(victims=(0, 1), places=tuple(places[:2])))
    verdict = cluster.record.verdict
    assert verdict.suspects.first == (0, 1, 2, 3)
    return verdict.cause.detail.partition(": ")[2].replace(", after 0 steps", "")


def test_a_timeout_outranks_the_closed_connection_that_was_told_before_it():
    closed, timed_out = (
        Failure(0, FailureKind.EXCEPTION, "a", rank, detail, 1, lost_peer=True, timed_out=rank == 1)
        for rank, detail in enumerate(("Connection closed by peer", "Timed out waiting 2000ms"))
    )
    assert likelier_cause(closed, timed_out) == likelier_cause(timed_out, closed) == timed_out


WAITS = ("waiting", 1, 5)


@pytest.mark.parametrize(
    ("ranks", "blamed"),
    [
        ([WAITS, WAITS, ("busy", 2, 5), WAITS], [2]),
        ([WAITS, ("frozen", None, 5), ("busy", 2, 4), WAITS], [1]),
        # Waits that weren't recognized: the rank that is behind, or else the odd one.
        ([("blocked", 1, 6), ("blocked", 1, 5), ("busy", 2, 6), ("blocked", 1, 6)], [1]),
        ([("busy", 1, 5), ("busy", 1, 5), ("busy", 1, 5), ("blocked", 2, 5)], [3]),
        # Under NCCL, where a rank blocks says nothing of who is at fault.
        ([("waiting", 2, 5), WAITS, WAITS, WAITS], [0, 1, 2, 3]),
        ([WAITS, ("exited", None, 5), WAITS, WAITS], [1]),
        ([("blocked", 1, 5), ("exited", 7, 5), ("blocked", 1, 5), ("blocked", 1, 5)], [1]),
        ([("busy", 2, 5), ("exited", None, 5), ("exited", None, 5), WAITS], [0]),
        ([WAITS, ("busy", 2, 5), WAITS, ("busy", 2, 5)], [1, 3]),
        ([WAITS, WAITS, WAITS], [3]),
        ([WAITS] * 4, [0, 1, 2, 3]),
    ],
)
def test_the_rank_that_is_stuck_is_the_cause_of_a_hang(ranks, blamed):
    cluster = running()
    stall(cluster, *ranks)
    verdict = cluster.record.verdict
    assert list(verdict.suspects.first or [verdict.cause.rank]) == blamed
    assert blamed[0] in verdict.stacks[0].ranks
    assert not set(blamed) & set(verdict.victims.first)


def test_a_debugger_is_no_hang_and_nor_is_the_step_after_it():
    cluster = running()
    stall(cluster, WAITS, WAITS, ("debugged", 9, 5), WAITS)
    cluster.wait(10 * TIMEOUT)
    stall(cluster, WAITS, WAITS, ("busy", 2, 5), WAITS)
    cluster.wait(2 * TIMEOUT - 1)
    assert (cluster.record.phase, cluster.events.count("warning")) == (Phase.RUNNING, 1)
    cluster.wait(1)
    assert cluster.record.verdict.cause.rank == 2


def test_a_stall_that_ends_while_stacks_are_taken_is_no_hang():
    cluster = running()
    cluster.report("a", Stage.RUNNING, overdue=Overdue.NEXT_STEP)
    assert cluster.last("b", Inspect)
    cluster.report("a", Stage.RUNNING, overdue=None)
    cluster.wait(1000)
    assert (cluster.record.phase, cluster.record.verdict) == (Phase.RUNNING, None)


def test_a_stall_that_a_missing_host_explains_is_blamed_on_that_host():
    cluster = running()
    cluster.disconnect("b")
    stall(cluster, WAITS, WAITS)
    cluster.wait(10 + cluster.spec.join_timeout)
    assert cluster.record.verdict.cause.kind is FailureKind.HOST_LOST


def test_what_every_host_is_sent_of_a_verdict_stays_small():
    cluster = Cluster(nnodes=40)
    cluster.join(*(f"n{number}" for number in range(40)), devices=256)
    cluster.fail("n7")
    sent = truncate(cluster.record.verdict)
    assert (sent.stopped.count, len(codec.to_bytes(sent)) < 300) == (40 * 256 - 1, True)
    assert "10239 ranks, such as ranks 0-63" in explain(sent)


def halted(cluster, generation=0):
    for host in list(cluster.slow):
        cluster.report(host, Stage.HALTED, generation=generation)
    return cluster.record.verdict


def test_an_abort_does_not_outrank_an_earlier_exception_unless_it_is_the_hardwares():
    for hardware, cause in ((False, "a"), (True, "b")):
        cluster = running()
        cluster.slow = {"a", "b"}
        cluster.fail("a", FailureKind.EXCEPTION)
        cluster.fail("b", FailureKind.SIGNAL, 134, hardware=hardware)
        assert halted(cluster).cause.host == cause


@pytest.mark.parametrize(("hardware", "planned"), [(True, "ac"), (False, "ab")])
def test_only_faulty_hardware_is_set_aside_at_its_first_failure(hardware, planned):
    cluster = running(max_restarts=1)
    cluster.join("c")
    cluster.fail("b", FailureKind.EXCEPTION, hardware=hardware)
    assert cluster.planned == planned
    assert ("host b is faulty" in explain(cluster.record.verdict)) == hardware


def test_an_elastic_job_does_without_faulty_hardware_until_its_agent_is_new():
    cluster = running(min_nodes=1, max_restarts=1)
    cluster.fail("b", FailureKind.SIGNAL, 134, hardware=True)
    cluster.replace_coordinator()
    cluster.join("a", "b")
    cluster.wait(3600)
    assert cluster.planned == "a"
    cluster.lose("b")
    cluster.join("b", agent="after a reset")
    cluster.wait(10)
    assert cluster.planned == "ab"


def test_both_ends_of_a_bad_link_are_suspected_and_no_bystander():
    cluster = Cluster(nnodes=3)
    for number, name in enumerate("abc", start=1):
        cluster.join(name, address=f"10.0.0.{number}")
    cluster.slow = {"a", "b"}
    words = b"terminated with exception: ncclRemoteError\nLast error:\n"
    words += b"NET/IB: Got completion from peer 10.0.0.3<4711> with status=12 opcode=1 hca mlx5_2"
    how = diagnose(-6, words)
    cluster.fail("a", how.kind, 134, how.lost_peer, hardware=how.hardware, far_end=how.far_end)
    assert halted(cluster).suspects.first == (0, 4, 5)


@pytest.mark.parametrize(("complaining", "uses_spare"), [("a", True), ("abc", False)])
def test_a_spare_replaces_an_end_of_one_link_that_fails_twice(complaining, uses_spare):
    cluster = Cluster(nnodes=3, max_restarts=2, restart_backoff=0)
    for number, name in enumerate("abcd", start=1):
        cluster.join(name, address=f"10.0.0.{number}")
    for generation in range(2):
        assert cluster.planned == "abc"
        cluster.slow = set("abc")
        for name in complaining:
            cluster.fail(name, FailureKind.SIGNAL, 134, True, hardware=True, far_end="10.0.0.3")
        halted(cluster, generation)
    assert "b" in cluster.planned
    assert ("d" in cluster.planned) == uses_spare


def test_an_error_on_a_link_makes_a_suspect_and_sets_no_host_aside():
    cluster = running(max_restarts=1)
    cluster.join("c")
    cluster.slow = {"a", "b"}
    cluster.fail("a", FailureKind.EXCEPTION, lost_peer=True)
    cluster.fail("b", FailureKind.SIGNAL, 134, lost_peer=True, hardware=True)
    assert (halted(cluster).suspects.first, cluster.planned) == ((2,), "ab")

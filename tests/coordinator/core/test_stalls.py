"""Stalls on the pure core: whom the recorders' numbers blame, and when a generation is ended."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcoord_coordinator.core.inputs import Received
from meshcoord_coordinator.views.mesh_grid import cells
from meshcoord_coordinator.views.status import summary
from meshcoord_protocol.agent import Halt, Inspect, Notice, Stacks, Stage, Urgency
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.failure import Activity, Exits, Failure, FailureKind, Frame, Stack
from meshcoord_protocol.job import Phase, Progress
from meshcoord_protocol.stalls import Certainty, Operation, RankRange, SequenceState
from tests.support.fake_cluster import Cluster

GROUPS = {"world": (0, 1, 2, 3), "01": (0, 1), "23": (2, 3), "02": (0, 2), "13": (1, 3)}
NAMES = {"world": "default_pg"}
SURE = Certainty(is_quiet=True, is_held=True, is_blocked=True)


def unfinished(group, number=7, name="all_reduce", **more):
    return group, number, Operation(number, name, **more)


def finished(group, number):
    return group, number, None


class Stalled(Cluster):
    """Four ranks on mesh dp=2,tp=2. Each is its activity, then where it is in some groups."""

    def __init__(self, *ranks, steps=5, **spec):
        super().__init__(mesh="dp=2,tp=2", **spec)
        self.join("a", "b")
        self.steps, self.moving, self.doubts = steps, set(), {}
        self.working, self.longest_pause = set(), 1.0
        self.stall(*ranks)

    def stall(self, *ranks):
        self.doing, self.moved_at = ranks, self.now
        self.wait(4)
        for host in "ab":
            quiet = tuple(rank for rank in self.ranks(host) if ranks[rank][0] == "waiting")
            self.report(host, Stage.RUNNING, quiet=quiet)

    def answer(self, host, order):
        stacks, states, idle = [], [], []
        for rank in self.ranks(host):
            activity, *places = self.doing[rank]
            frames = (Frame("/src/t.py", rank + 1, "f"),)
            stacks.append(Stack((rank,), frames, Activity(activity), self.steps))
            idle.append(0 if rank in self.moving else self.now - self.moved_at)
            states += [
                SequenceState(
                    (rank,),
                    group,
                    RankRange.covering(GROUPS[group]),
                    NAMES.get(group, "undefined"),
                    *place,
                )
                for group, *place in places
            ]
        saved_in = "/logs" if order.save else ""
        known = tuple(replace(SURE, **self.doubts.get(rank, {})) for rank in self.ranks(host))
        rest = tuple(0 if r in self.working else self.now - self.moved_at for r in self.ranks(host))
        found = (tuple(stacks), tuple(states), tuple(idle), saved_in, known, rest)
        return Stacks(order.generation, order.number, *found, self.longest_pause)

    @property
    def stuck(self):
        return summary(self.job, self.now).stuck


IN_WORLD = ("waiting", unfinished("world"))
ONE_IS_LATE = (IN_WORLD, IN_WORLD, ("busy", finished("world", 6)), IN_WORLD)
NO_RANK = (
    "which every member has reached: the network or a device may be the cause, unless their roots "
    "or tags differ"
)


@pytest.mark.parametrize(
    ("ranks", "blamed", "message"),
    [
        (
            ONE_IS_LATE,
            (2,),
            "ranks 0-1, 3 wait in all_reduce 7 on world for rank 2 on host b, at t.py:3 in f",
        ),
        (
            (*[("waiting", unfinished("world", has_started=True))] * 3, IN_WORLD),
            (3,),
            "ranks 0-3 wait in all_reduce 7 on world, which the GPU of rank 3 on host b, at "
            "t.py:4 in f, has yet to begin",
        ),
        # Its stack looks like the others', as when its GPU is stuck before the collective.
        ((IN_WORLD, ("waiting",), IN_WORLD, IN_WORLD), (1,), "for rank 1 on host a"),
        # Its CPU has run on, but it has come.
        ((("busy", unfinished("world")), *ONE_IS_LATE[1:]), (2,), "ranks 1, 3 wait in"),
        # An exit may be harmless, once the living rank comes.
        ((IN_WORLD, ("exited",), *ONE_IS_LATE[2:]), (2,), "for rank 2 on host b"),
        ((IN_WORLD,) * 4, (), f"ranks 0-3 wait in all_reduce 7 on world, {NO_RANK}"),
        (
            (("waiting", unfinished("01")), ("waiting", unfinished("13")), ("busy",), ("frozen",)),
            (3,),
            "rank 1 waits in all_reduce 7 on dp for rank 3 on host b, suspended",
        ),
        # Under NCCL, rank 1 has enqueued both, and its GPU is in the first.
        (
            (
                ("waiting", unfinished("01")),
                ("waiting", unfinished("13"), unfinished("01", is_queued=True)),
                ("busy",),
                ("waiting", unfinished("13")),
            ),
            (),
            f"ranks 1, 3 wait in all_reduce 7 on dp, {NO_RANK}; rank 0 waits in turn",
        ),
        # A cycle, but for rank 0's other wait, which rank 2 can end.
        (
            (
                ("waiting", unfinished("01"), unfinished("02")),
                ("waiting", unfinished("world")),
                ("busy",),
                IN_WORLD,
            ),
            (2,),
            "for rank 2 on host b",
        ),
    ],
)
def test_a_stall_that_may_end_is_reported_and_left_alone(ranks, blamed, message):
    cluster = Stalled(*ranks)
    cluster.wait(19)
    assert cluster.stuck is None
    cluster.wait(2)
    assert (cluster.stuck.ranks, cluster.stuck.seconds) == (blamed, 25)
    assert message in cluster.stuck.message
    assert message in cluster.last("b", Notice).message
    cluster.wait(3600)
    assert (cluster.record.phase, cluster.events.count("stuck")) == (Phase.RUNNING, 1)
    cluster.stall(*[("busy",)] * 4)
    assert (cluster.stuck, cluster.job.deadline) == (None, None)


SMALL, LARGE = (("waiting", unfinished("world", size=f"{n} x Float")) for n in (1, 2))
BROADCASTS = {n: ("waiting", unfinished("world", n, "broadcast")) for n in (7, 8)}


@pytest.mark.parametrize(
    ("ranks", "blamed", "message"),
    [
        ((("waiting", unfinished("world", name="barrier")), *[IN_WORLD] * 3), [0], "barrier by"),
        ((SMALL, SMALL, LARGE, SMALL), [2], "all_reduce of 2 x Float by rank 2"),
        ((SMALL, SMALL, LARGE, LARGE), [0, 1, 2, 3], "ranks differ in collective 7 on world"),
        # Those that are past it can only have taken part in the broadcast.
        ((BROADCASTS[7], BROADCASTS[8], IN_WORLD, BROADCASTS[8]), [2], "all_reduce by rank 2"),
        ((IN_WORLD, IN_WORLD, ("waiting", unfinished("23")), IN_WORLD), [2], "7 on tp for rank 3"),
        ((IN_WORLD, ("exited",), IN_WORLD, IN_WORLD), [1], "which has exited"),
        # Ranks that aren't involved may do as they like.
        ((("waiting", unfinished("01")), ("exited",), ("busy",), ("busy",)), [1], "has exited"),
        # NCCL's streams, in opposite orders.
        (
            (
                ("waiting", unfinished("01"), unfinished("world", is_queued=True)),
                ("waiting", unfinished("world"), unfinished("01", is_queued=True)),
                IN_WORLD,
                IN_WORLD,
            ),
            [0],
            "ranks 0-3 wait in all_reduce 7 on world for rank 0",
        ),
    ],
)
def test_a_deadlock_is_ended_after_a_second_sample_that_is_saved(ranks, blamed, message):
    cluster = Stalled(*ranks)
    cluster.wait(4.9)
    assert cluster.record.verdict is None
    cluster.wait(0.2)
    verdict = cluster.record.verdict
    assert list(verdict.suspects.first or [verdict.cause.rank]) == blamed
    assert message in verdict.cause.detail
    assert verdict.dumps == f"/logs on host {verdict.cause.host}"


CYCLE = (IN_WORLD, IN_WORLD, ("waiting", unfinished("23")), IN_WORLD)


@pytest.mark.parametrize(
    ("ranks", "doubt", "ends"),
    [
        *((CYCLE, doubt, False) for doubt in vars(SURE)),
        # Nothing that its main thread might yet issue could mend these.
        *(((SMALL, SMALL, LARGE, SMALL), doubt, doubt == "is_blocked") for doubt in vars(SURE)),
        ((IN_WORLD, IN_WORLD, ("exited",), IN_WORLD), "is_quiet", False),
    ],
)
def test_a_rank_that_may_yet_issue_an_operation_spoils_the_proof(ranks, doubt, ends):
    cluster = Stalled(*ranks)
    cluster.doubts = {2: {doubt: False}}
    cluster.wait(60)
    assert (cluster.record.verdict is not None, cluster.stuck is None) == (ends, ends)


def test_without_a_record_a_long_wait_of_every_rank_may_be_work():
    cluster = Stalled(*[("waiting",)] * 4, hang_timeout=60)
    cluster.wait(600)
    assert (cluster.record.verdict, cluster.stuck.ranks) == (None, ())


def test_samples_prove_nothing_if_a_number_has_moved_between_them():
    cluster = Stalled(SMALL, SMALL, LARGE, SMALL)
    cluster.moving = {1}
    cluster.wait(100)
    assert (cluster.record.verdict, cluster.stuck) == (None, None)


def test_a_deadlock_that_forms_late_is_ended_as_soon():
    cluster = Stalled(*ONE_IS_LATE)
    cluster.wait(41)
    cluster.stall(SMALL, SMALL, LARGE, SMALL)
    cluster.wait(6)
    assert cluster.record.verdict.cause.rank == 2


def test_a_report_waits_for_eight_steps_time():
    cluster = Stalled(*ONE_IS_LATE)
    cluster.apply(Received("a", Progress(0, 5, 0.1, is_inferred=True)))
    cluster.wait(75)
    assert cluster.stuck is None
    cluster.wait(2)
    assert cluster.stuck


@pytest.mark.parametrize(
    ("steps", "moving", "ends"), [(5, (), True), (0, (), False), (5, (2,), False)]
)
def test_the_hang_timeout_needs_a_step_before_it_and_no_operation_finishing(steps, moving, ends):
    cluster = Stalled(*ONE_IS_LATE, steps=steps, hang_timeout=60)
    cluster.moving = set(moving)
    cluster.wait(55)
    assert cluster.record.verdict is None
    cluster.wait(2)
    assert (cluster.record.verdict is not None) == ends


def test_a_wait_for_a_rank_in_a_debugger_outlasts_the_hang_timeout():
    cluster = Stalled(IN_WORLD, IN_WORLD, ("debugged",), IN_WORLD, hang_timeout=60)
    cluster.wait(3600)
    assert (cluster.record.verdict, cluster.stuck.ranks) == (None, (2,))


def test_a_new_coordinator_finds_the_stall_again():
    cluster = Stalled(*ONE_IS_LATE)
    cluster.wait(100)
    cluster.replace_coordinator()
    cluster.join("a", "b")
    cluster.report("a", Stage.RUNNING), cluster.report("b", Stage.RUNNING)
    cluster.wait(2)
    assert (cluster.stuck.ranks, cluster.stuck.seconds) == ((2,), 106)


def test_a_long_stall_is_sampled_seldom():
    cluster = Stalled(*ONE_IS_LATE)
    cluster.wait(3000)
    looks = [order for order in cluster.orders["a"] if isinstance(order, Inspect)]
    assert (len(looks) < 105, sum(look.save for look in looks)) == (True, 1)


@pytest.mark.parametrize(
    "members", [RankRange(3, 2, 1), RankRange(0, 2**31, 0), RankRange(0, 0, 1)]
)
def test_a_group_that_is_not_in_the_job_is_refused(members):
    cluster = Stalled(*ONE_IS_LATE)
    answer = cluster.answer("a", Inspect(0, 1))
    bad = replace(answer, sequences=(replace(answer.sequences[0], members=(members,)),))
    with pytest.raises(UsageError, match="a group's"):
        cluster.apply(Received("a", bad))


@given(st.sets(st.integers(0, 40)))
def test_any_ranks_are_covered_by_ranges(ranks):
    assert [rank for part in RankRange.covering(ranks) for rank in part.ranks] == sorted(ranks)


def _places(rank):
    def place(group):
        number, name = st.integers(1, 2), st.sampled_from(["barrier", "gather"])
        waits = st.builds(unfinished, st.just(group), number, name, is_queued=st.booleans())
        return waits | st.builds(finished, st.just(group), number)

    groups = st.sets(st.sampled_from([name for name, ranks in GROUPS.items() if rank in ranks]))
    places = groups.flatmap(lambda chosen: st.tuples(*map(place, sorted(chosen))))
    activity = st.sampled_from(["waiting", "waiting", "waiting", "busy", "exited"])
    return st.builds(lambda doing, where: (doing, *where), activity, places)


@given(st.tuples(*map(_places, range(4))))
def test_no_sample_ends_a_job_over_a_rank_that_can_move(ranks):
    cluster = Stalled(*ranks)
    cluster.wait(60)
    if verdict := cluster.record.verdict:
        assert all(
            ranks[rank][0] != "busy" for rank in verdict.suspects.first or [verdict.cause.rank]
        )
    else:
        assert bool(cluster.stuck) == any(doing[0] == "waiting" for doing in ranks)


def test_the_mesh_shows_who_hangs_and_who_waits():
    cluster = Stalled(*ONE_IS_LATE)
    cluster.wait(30)
    assert [cell.owner.state for cell in cells(cluster.job)] == [
        *("blocked", "blocked", "hung", "blocked")
    ]


@pytest.mark.parametrize(
    ("late", "urgency"), [(ONE_IS_LATE[2], Urgency.PROMPT), (IN_WORLD, Urgency.PATIENT)]
)
def test_after_a_timeout_only_ranks_that_may_yet_fail_are_waited_for(late, urgency):
    cluster = Stalled(IN_WORLD, IN_WORLD, late, IN_WORLD)
    cluster.slow = {"a", "b"}
    timeout = Failure(0, FailureKind.EXCEPTION, "a", 0, "Timed out waiting 9000ms", 1, True)
    timeout = replace(timeout, timed_out=True)
    cluster.report("a", Stage.RUNNING, failure=timeout, exits=Exits(victims=(0,)))
    assert cluster.last("b", Halt).urgency is urgency


def seconds_until_ended(cluster, most=300):
    generation = cluster.record.generation
    while cluster.now - cluster.moved_at < most:
        if cluster.record.halt or cluster.record.generation > generation or cluster.record.outcome:
            return cluster.now - cluster.moved_at
        cluster.wait(0.5)
    return None


@pytest.mark.parametrize(("pause", "limit"), [(1, 5), (20, 60)])
def test_auto_ends_a_stall_after_three_times_the_longest_pause(pause, limit):
    cluster = Stalled(*[("busy",)] * 4, hang_timeout_is_auto=True)
    cluster.longest_pause, cluster.working = pause, {0, 1, 3}
    cluster.stall(*ONE_IS_LATE)
    assert limit <= seconds_until_ended(cluster) <= limit + 2
    assert cluster.record.verdict.cause.rank == 2


@pytest.mark.parametrize(
    ("ranks", "working", "steps"),
    [
        (ONE_IS_LATE, {2}, 5),
        (ONE_IS_LATE, set(), 0),
        ((IN_WORLD,) * 4, {1}, 5),
        ((IN_WORLD, IN_WORLD, ("debugged",), IN_WORLD), set(), 5),
        ((("waiting",), ("waiting",), ("frozen",), ("busy",)), {3}, 5),
    ],
    ids=["at work", "before a step", "a transfer", "a debugger", "another may be awaited"],
)
def test_auto_leaves_alone(ranks, working, steps):
    cluster = Stalled(*[("busy",)] * 4, steps=steps, hang_timeout_is_auto=True)
    cluster.working = working
    cluster.stall(*ranks)
    assert seconds_until_ended(cluster) is None


@pytest.mark.parametrize("activity", ["exited", "busy"])
def test_auto_leaves_alone_ranks_whose_wait_has_ended_since_they_were_quiet(activity):
    cluster = Stalled(*ONE_IS_LATE, hang_timeout_is_auto=True)
    cluster.doing = [(activity,)] * 4
    cluster.moving = {0, 1, 2, 3} if activity == "exited" else set()  # They have just returned.
    assert seconds_until_ended(cluster) is None

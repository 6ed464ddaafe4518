"""The cause of a stall, from one round of samples. The recorders judge, and the stacks explain."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from math import inf

from meshcoord_coordinator.core.stalls.stack_requests import StackRequest
from meshcoord_coordinator.core.stalls.wait_graph import (
    AwaitedOperation,
    Reach,
    WaitGraph,
    on_cycles,
)
from meshcoord_protocol.failure import Activity, Frame, Stack, is_library_file
from meshcoord_protocol.storage import Plan
from meshcoord_protocol.text import folded, listed, named_ranks, one_line

# What torch calls them.
_DEFAULT_GROUP, _UNNAMED_GROUP = "default_pg", "undefined"
_C10D = "/torch/distributed/distributed_c10d.py"
# Only these can end on some members while another is doing something else.
_ROOTED = ("broadcast", "reduce", "scatter", "gather")
_THROUGH = (Activity.EXITING, Activity.EXITED)
_NO_RANK = "the network or a device may be the cause"

# At the end of a chain, a rank in an earlier tier is likelier to be the cause than any in a later.
_HEAD_TIERS = {Activity.WAITING: 1, Activity.EXITED: 2}
# The same, where there are only stacks to go by.
_STACK_TIERS = {Activity.FROZEN: -1, Activity.WAITING: 1}
# All else being equal. A rank that is blocked may be in a collective that we didn't recognize.
_TIE_BREAK = {Activity.EXITED: 1, Activity.BLOCKED: 2}
_STATES = {
    Activity.FROZEN: ", suspended or held in the kernel",
    Activity.EXITED: ", which has exited",
    Activity.DEBUGGED: ", in a debugger",
    Activity.EXITING: ", past the end of its script",
}


@dataclass(frozen=True)
class Stall:
    message: str
    # The ranks to blame, ascending. There are none if a network or a device may be the cause.
    culprits: tuple[int, ...]
    # The ranks that wait. There are none if all are at work of their own.
    waiters: frozenset[int]
    # For how long none of the ranks that are involved has moved.
    seconds: float
    operation: str = ""
    group: str = ""
    # As things stand, no rank that is involved can ever move.
    is_deadlock: bool = False
    # For all we can see, every rank may be waiting only for its own device.
    may_be_work: bool = False
    # No rank waits, and those that stand still are through their scripts.
    is_at_exit: bool = False


class Diagnosis:
    def __init__(self, plan: Plan, request: StackRequest) -> None:
        self._plan = plan
        self._stacks = request.stacks
        self._stack_of = {rank: stack for stack in self._stacks for rank in stack.ranks}
        self._request = request
        self.waiting = set(self._doing(Activity.WAITING, self._stack_of))
        self._graph = WaitGraph(request.sequences, self.waiting)

    def of(self, quiet: Collection[int]) -> Stall:
        """Why these ranks stand still."""
        reach = self._graph.reach(quiet)
        if quiet and not self.waiting and self._are_through(quiet):
            return self._at_exit(quiet)
        if not reach.waits:
            return self._from_stacks()
        seconds = self._least_idle(reach.waiters | reach.heads)
        return replace(self._from_waits(reach), seconds=seconds, is_deadlock=self._is_dead(reach))

    def whereabouts(self, ranks: Collection[int]) -> str:
        """`rank 2 on host b, at train.py:9 in load_batch`, with as much as the ranks share."""
        hosts = set(map(self._plan.host_of, ranks))
        places = {_place(self._stack_of[rank]) for rank in ranks}
        on = f"host {min(hosts)}" if len(hosts) == 1 else f"hosts {folded(hosts)}"
        return f"{named_ranks(ranks)} on {on}{min(places) if len(places) == 1 else ''}"

    def _are_through(self, ranks: Iterable[int]) -> bool:
        return all(self._stack_of[rank].activity in _THROUGH for rank in ranks)

    def _at_exit(self, quiet: Collection[int]) -> Stall:
        if not self._are_through(self._stack_of):  # They may be waiting for one that still works.
            return Stall("", (), frozenset(), inf, is_at_exit=True)
        culprits = sorted(self._doing(Activity.EXITING, self._stack_of))
        whom = self.whereabouts(culprits) if culprits else f"{named_ranks(quiet)}, in teardown"
        culprits = culprits or sorted(quiet)
        message = one_line(f"the job waits only for the exit of {whom}")
        seconds = self._least_idle(culprits)
        return Stall(message, tuple(culprits), frozenset(), seconds, is_at_exit=True)

    def _is_dead(self, reach: Reach) -> bool:
        """Whether nothing that is involved can move: no rank, thread, network or device."""
        known = self._request.certainties
        missing = {rank for wait in reach.waits for rank in wait.missing} & reach.waiters
        return (
            all(map(self._has_left, reach.heads))
            and all(known[rank].is_quiet and known[rank].is_held for rank in reach.waiters)
            and all(known[rank].is_blocked for rank in missing)
            and not any(wait.is_under_way for wait in reach.waits)
        )

    def _has_left(self, rank: int) -> bool:
        """One that has a stack is only held in its teardown, and may have other threads."""
        stack = self._stack_of[rank]
        is_quiet = not stack.frames or self._request.certainties[rank].is_quiet
        return stack.activity is Activity.EXITED and is_quiet

    def _from_waits(self, reach: Reach) -> Stall:
        if wait := next((wait for wait in reach.waits if wait.is_mismatch), None):
            culprits, message = _minority(wait), self._mismatch(wait)
            shown = [wait]
        elif heads := self._likeliest(reach.heads):
            shown = [wait for wait in reach.waits if not heads.isdisjoint(wait.held_up_by)]
            culprits, wait = sorted(heads), shown[0]
            its_own = heads.intersection(wait.held_up_by)
            message = f"{self._clause(wait)} for {self.whereabouts(its_own)}"
            if others := heads - its_own:
                message += f"; others wait for {self.whereabouts(others)}"
            else:
                shown = [wait]
        elif wait := next((w for w in reach.waits if w.is_under_way and w.unstarted), None):
            culprits, shown = wait.unstarted, [wait]
            whom = self.whereabouts(culprits)
            message = f"{self._clause(wait)}, which the GPU of {whom}, has yet to begin"
        elif wait := next((wait for wait in reach.waits if wait.is_under_way), None):
            culprits, shown = [], [wait]
            message = f"{self._clause(wait)}, which every member has reached: {_NO_RANK}"
            message += ", unless their roots or tags differ"
        else:
            cycles = on_cycles(reach.waits) or reach.waits
            culprits = _most_awaited(cycles)
            wait = next(wait for wait in cycles if culprits[0] in wait.held_up_by)
            shown = list(dict.fromkeys([wait, *self._graph.waits_of.get(culprits[0], [])[:1]]))
            message = "; ".join(
                f"{self._clause(each)} for {self.whereabouts(each.held_up_by)}" for each in shown
            )
        if behind := reach.waiters.difference(culprits, *(each.waiters for each in shown)):
            message += f"; {_wait(behind)} in turn"
        waiters = frozenset(reach.waiters)
        return Stall(one_line(message), tuple(culprits), waiters, inf, wait.name, self._group(wait))

    def _from_stacks(self) -> Stall:
        """For JAX, and for what the recorder lacks, such as the making of a group."""
        waiters, seconds = frozenset(self.waiting), self._least_idle(self._stack_of)
        calls = {_torch_call(self._stack_of[rank].frames) for rank in waiters}
        operation = min(calls) if len(calls) == 1 else ""
        waiting = _wait(waiters) + (f" in {operation}" if operation else "")
        if len(waiters) == len(self._stack_of):
            if operation:
                return Stall(f"{waiting}: {_NO_RANK}", (), waiters, seconds, operation)
            # They may not be waiting for each other at all, so no timeout of waits applies.
            message = f"{waiting} for their devices: {_NO_RANK}, or a long computation"
            return Stall(message, (), waiters, seconds, may_be_work=True)

        culprits = sorted(rank for stack in _odd_stacks(self._stacks) for rank in stack.ranks)
        whom = self.whereabouts(culprits)
        message = f"{waiting} for {whom}" if waiters else f"no rank waits for another: see {whom}"
        known = [self._request.certainties[rank] for rank in waiters]
        is_deadlock = (
            operation == "init_process_group"
            and all(each.is_quiet and each.is_blocked for each in known)
            and all(map(self._has_left, self._stack_of.keys() - waiters))
        )
        return Stall(
            one_line(message), tuple(culprits), waiters, seconds, operation, "", is_deadlock
        )

    def _doing(self, activity: Activity, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if self._stack_of[rank].activity is activity]

    def _least_idle(self, ranks: Iterable[int]) -> float:
        return min(self._request.idle.get(rank, inf) for rank in ranks)

    def _likeliest(self, heads: Collection[int]) -> set[int]:
        tiers = {rank: _HEAD_TIERS.get(self._stack_of[rank].activity, 0) for rank in heads}
        first = min(tiers.values(), default=0)
        return {rank for rank in heads if tiers[rank] == first}

    def _clause(self, wait: AwaitedOperation) -> str:
        group = self._group(wait)
        return f"{_wait(wait.waiters)} in {wait.name} {wait.number}{group and f' on {group}'}"

    def _mismatch(self, wait: AwaitedOperation) -> str:
        variants = sorted(wait.variants.items(), key=lambda variant: len(variant[1]))
        names_differ = len({name for (name, _), _ in variants}) > 1
        parts = [
            f"{name}{'' if names_differ else f' of {size}'} by {self.whereabouts(ranks)}"
            for (name, size), ranks in variants
        ]
        collective = f"collective {wait.number} on {self._group(wait)}"
        return f"ranks differ in {collective}: {listed(parts, '; ')}"

    def _group(self, wait: AwaitedOperation) -> str:
        """The script's name for it, or else the mesh axis along which it lies."""
        if wait.group not in (_DEFAULT_GROUP, _UNNAMED_GROUP):
            return one_line(wait.group.removeprefix("mesh_"))
        mesh, members, is_world = self._plan.mesh, wait.members, wait.group == _DEFAULT_GROUP
        if not is_world and len(members) == self._plan.world_size:
            return "a new group of all ranks"
        for axis in mesh.axes:
            if axis.size == len(members) and mesh.group(members[0], [axis.name]) == members:
                return axis.name
        return "world" if is_world else f"the group of {named_ranks(members)}"


def users_frames(frames: Iterable[Frame]) -> list[Frame]:
    return [frame for frame in frames if not is_library_file(frame.file)]


def _wait(ranks: Collection[int]) -> str:
    return f"{named_ranks(ranks)} {'waits' if len(ranks) == 1 else 'wait'}"


def _place(stack: Stack) -> str:
    state, frames = _STATES.get(stack.activity, ""), users_frames(stack.frames) or stack.frames
    if not frames or stack.activity is Activity.EXITED:
        return state
    frame = frames[-1]
    return f"{state}, at {frame.file.rpartition('/')[2]}:{frame.line} in {frame.function}"


def _torch_call(frames: Iterable[Frame]) -> str:
    return next((frame.function for frame in frames if frame.file.endswith(_C10D)), "")


def _minority(mismatch: AwaitedOperation) -> list[int]:
    """The ranks outside the largest variant, or all if no variant is the largest."""
    variants = mismatch.variants
    votes = Counter({variant: len(ranks) for variant, ranks in variants.items()})
    if len(rooted := [variant for variant in variants if variant[0] in _ROOTED]) == 1:
        votes[rooted[0]] += mismatch.finished
    (largest, most), (_, next_most) = votes.most_common(2)
    odd = (ranks for variant, ranks in variants.items() if variant != largest or most == next_most)
    return sorted(rank for ranks in odd for rank in ranks)


def _most_awaited(waits: list[AwaitedOperation]) -> list[int]:
    """In a cycle, every rank is awaited. Each waiter's blame is shared among those it waits for."""
    blame: dict[int, Fraction] = defaultdict(Fraction)
    for wait in waits:
        for rank in wait.held_up_by:
            blame[rank] += Fraction(len(wait.waiters), len(wait.held_up_by))
    most = max(blame.values())
    return sorted(rank for rank in blame if blame[rank] == most)


def _odd_stacks(stacks: list[Stack]) -> list[Stack]:
    """The stacks of the ranks that the others most likely wait for.

    Not every wait for a peer can be recognized. So among the ranks that aren't known to wait, we
    take those that are furthest behind, and of them those that are where the fewest others are.
    """
    company: Counter[object] = Counter()
    for stack in stacks:
        company[stack.frames or stack.activity] += len(stack.ranks)

    def blame_order(stack: Stack) -> tuple[int, int, int, int]:
        alike, tier = company[stack.frames or stack.activity], _STACK_TIERS.get(stack.activity, 0)
        return tier, stack.steps, alike, _TIE_BREAK.get(stack.activity, 0)

    least = min(map(blame_order, stacks))
    return [stack for stack in stacks if blame_order(stack) == least]

"""Which ranks wait for which, from their flight recorders' sequence numbers.

A rank that is blocked may be waiting for any of its unfinished operations, and an operation for any
member that holds it up. Following all of those leads to every rank that could end the stall.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from meshcoord_protocol.stalls import Operation, RankRange, SequenceState


@dataclass(eq=False)
class AwaitedOperation:
    """One operation, by its sequence and number, and the blocked ranks that haven't finished it."""

    group: str
    members: list[int]
    number: int
    # What each of those ranks has issued under this number.
    waiters: dict[int, Operation] = field(default_factory=dict)
    # Members that haven't issued it.
    missing: list[int] = field(default_factory=list)
    # Members that have, but must finish an earlier operation first.
    queued: list[int] = field(default_factory=list)
    # How many members are past it.
    finished: int = 0

    @property
    def name(self) -> str:
        """The commonest, unless they are two ends of one message."""
        if {name for name, _ in self.variants} == {"send", "recv"}:
            return "send and recv"
        (name, _), _ = max(self.variants.items(), key=lambda variant: len(variant[1]))
        return name

    @property
    def variants(self) -> dict[tuple[str, str], list[int]]:
        """The waiters, by their operation's name and size."""
        ranks = defaultdict(list)
        for rank, operation in self.waiters.items():
            ranks[operation.name, operation.size].append(rank)
        return ranks

    @property
    def is_mismatch(self) -> bool:
        names = {name for name, _ in self.variants}
        return len(self.variants) > 1 and not names <= {"send", "recv"}

    @property
    def held_up_by(self) -> list[int]:
        return self.missing or self.queued

    @property
    def unstarted(self) -> list[int]:
        """The waiters whose devices haven't begun it, if others' are known to have."""
        behind = sorted(rank for rank, its in self.waiters.items() if not its.has_started)
        return behind if len(behind) < len(self.waiters) else []

    @property
    def is_under_way(self) -> bool:
        """Whether every member has begun it, so that only a network or a device can be slow."""
        return not self.held_up_by and not self.is_mismatch


@dataclass
class Reach:
    """All that some ranks wait for, directly or through others."""

    waits: list[AwaitedOperation] = field(default_factory=list)
    waiters: set[int] = field(default_factory=set)
    # The ranks at which the chains end, since they wait in nothing that is recorded.
    heads: set[int] = field(default_factory=set)


class WaitGraph:
    def __init__(self, states: Iterable[SequenceState], blocked: Collection[int]) -> None:
        self.waits_of: dict[int, list[AwaitedOperation]] = defaultdict(list)
        sequences: dict[tuple[str, tuple[RankRange, ...]], list[SequenceState]] = defaultdict(list)
        for state in states:
            sequences[state.key, state.members].append(state)
        for of_one in sequences.values():
            for wait in _waits_in(of_one, blocked):
                for rank in wait.waiters:
                    self.waits_of[rank].append(wait)

    def reach(self, ranks: Iterable[int]) -> Reach:
        found, due = Reach(), [rank for rank in ranks if rank in self.waits_of]
        seen: dict[AwaitedOperation, None] = {}
        while due:
            if (rank := due.pop()) not in self.waits_of:
                found.heads.add(rank)
            elif rank not in found.waiters:
                found.waiters.add(rank)
                for wait in (wait for wait in self.waits_of[rank] if wait not in seen):
                    seen[wait] = None
                    due += (*wait.waiters, *wait.held_up_by)
        found.waits = sorted(seen, key=lambda wait: (-len(wait.waiters), min(wait.waiters)))
        return found


def on_cycles(waits: Iterable[AwaitedOperation]) -> list[AwaitedOperation]:
    """These waits, less those that only line up behind the others."""
    left = list(waits)
    while True:
        awaited = {rank for wait in left for rank in wait.held_up_by}
        kept = [wait for wait in left if not awaited.isdisjoint(wait.waiters)]
        if len(kept) == len(left):
            return kept
        left = kept


def _waits_in(states: list[SequenceState], blocked: Collection[int]) -> Iterator[AwaitedOperation]:
    """The waits in one sequence. There is seldom more than one."""
    by_number: dict[int, dict[int, Operation]] = defaultdict(dict)
    for state in states:
        for rank in state.ranks:
            if state.unfinished and rank in blocked:
                by_number[state.unfinished.number][rank] = state.unfinished
    if not by_number:
        return
    members = [rank for part in states[0].members for rank in part.ranks]
    state_of = {rank: state for state in states for rank in state.ranks}
    for number, waiters in by_number.items():
        wait = AwaitedOperation(states[0].group, members, number, waiters)
        for rank in members:
            if not (its := state_of.get(rank)) or its.issued < number:
                wait.missing.append(rank)
            elif _is_behind(its.unfinished, number):
                wait.queued.append(rank)
            elif not its.unfinished or its.unfinished.number > number:
                wait.finished += 1
        yield wait


def _is_behind(unfinished: Operation | None, number: int) -> bool:
    if unfinished is None:
        return False
    return unfinished.is_queued if unfinished.number == number else unfinished.number < number

"""One round of asking every host what its workers are doing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from meshcoord_protocol.failure import Activity, Stack


class StackRequest:
    def __init__(
        self, number: int, ranks: Mapping[str, range], asked: Iterable[str], deadline: float
    ) -> None:
        self.number = number
        self.unanswered = set(asked)
        # None once it is over.
        self.deadline: float | None = deadline
        self._unknown = {host: set(its_own) for host, its_own in ranks.items()}
        # The keys have no ranks.
        self._ranks: dict[Stack, list[int]] = defaultdict(list)

    def add_answer(self, host: str, stacks: Iterable[Stack]) -> None:
        if self.deadline is not None and host in self.unanswered:
            self.unanswered.remove(host)
            for stack in stacks:
                its_own = self._unknown[host].intersection(stack.ranks)
                self._unknown[host] -= its_own
                self._ranks[replace(stack, ranks=())] += sorted(its_own)

    @property
    def stacks(self) -> list[Stack]:
        """A stack for each set of ranks that are alike in everything."""
        found = [replace(stack, ranks=tuple(ranks)) for stack, ranks in self._ranks.items()]
        silent = tuple(rank for ranks in self._unknown.values() for rank in ranks)
        return [stack for stack in (*found, Stack(silent, (), Activity.UNKNOWN)) if stack.ranks]


def merged(stacks: Iterable[Stack]) -> list[Stack]:
    """A stack for each place in the code, the rarest first."""
    alike: dict[object, list[Stack]] = defaultdict(list)
    for stack in stacks:
        alike[stack.frames or stack.activity, stack.activity is Activity.FROZEN].append(stack)
    groups = (
        replace(
            min(group, key=lambda stack: min(stack.ranks)),
            ranks=tuple(sorted(rank for stack in group for rank in stack.ranks)),
            steps=min(stack.steps for stack in group),
        )
        for group in alike.values()
    )
    return sorted(groups, key=lambda stack: (len(stack.ranks), stack.ranks))

"""One round of asking every host what its workers are doing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from meshcoord_protocol.agent import Inspect, Stacks
from meshcoord_protocol.failure import Activity, Stack
from meshcoord_protocol.stalls import Certainty, SequenceState
from meshcoord_protocol.text import one_line


class StackRequest:
    def __init__(
        self, order: Inspect, ranks: Mapping[str, range], asked: Iterable[str], deadline: float
    ) -> None:
        self.order = order
        self.unanswered = set(asked)
        # None once it is over.
        self.deadline: float | None = deadline
        self.sequences: list[SequenceState] = []
        # Seconds for which each rank has stood idle, where its host could say.
        self.idle: dict[int, float] = {}
        # Seconds for which each has used no CPU, device, disk or network, where its host looks.
        self.rest: dict[int, float] = {}
        self.longest_pause = 0.0
        # The folder of each host that has saved its answer.
        self.saved_in: dict[str, str] = {}
        self.certainties: dict[int, Certainty] = defaultdict(Certainty)
        self._ranks_of = ranks
        self._unknown = {host: set(its_own) for host, its_own in ranks.items()}
        # The keys have no ranks.
        self._ranks: dict[Stack, list[int]] = defaultdict(list)

    def add_answer(self, host: str, answer: Stacks) -> None:
        if self.deadline is None or host not in self.unanswered:
            return
        self.unanswered.remove(host)
        for stack in answer.stacks:
            its_own = self._unknown[host].intersection(stack.ranks)
            self._unknown[host] -= its_own
            self._ranks[replace(stack, ranks=())] += sorted(its_own)
        self.sequences += answer.sequences
        self.idle.update(zip(self._ranks_of[host], answer.idle, strict=False))
        self.rest.update(zip(self._ranks_of[host], answer.rest, strict=False))
        self.longest_pause = max(self.longest_pause, answer.longest_pause)
        self.certainties.update(zip(self._ranks_of[host], answer.certainties, strict=False))
        if answer.saved_in:
            self.saved_in[host] = one_line(answer.saved_in)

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

"""The workers' times for a step, folded into one message for the coordinator."""

from __future__ import annotations

from dataclasses import replace
from math import isclose

from meshcoord_agent.core.reaction import NEVER, Reaction
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.stalls import Workload, Workloads

# The other workers' figures are likely to be close behind one's.
_FOLD_SECONDS = 0.1
# From all of a job's hosts together, however many they are.
MESSAGES_A_SECOND = 80
_ALIKE_WITHIN = 0.02


class WorkloadReports:
    def __init__(self, assignment: Assignment) -> None:
        self.deadline = NEVER
        self._assignment = assignment
        self._latest: dict[int, Workload] = {}
        self._sent_at = -NEVER

    def on_workload(self, now: float, rank: int, workload: Workload) -> None:
        self._latest[rank] = workload
        self.send_soon(now)

    def send_soon(self, now: float) -> None:
        if self._latest:
            allowed_at = self._sent_at + self._assignment.hosts / MESSAGES_A_SECOND
            self.deadline = min(self.deadline, max(now + _FOLD_SECONDS, allowed_at))

    def proceed(self, reaction: Reaction) -> None:
        if reaction.now < self.deadline:
            return
        self.deadline, self._sent_at = NEVER, reaction.now
        alike: dict[Workload, list[int]] = {}
        for rank, workload in sorted(self._latest.items()):
            first = next((other for other in alike if _are_alike(other, workload)), workload)
            alike.setdefault(first, []).append(rank)
        folded = tuple(replace(first, ranks=tuple(ranks)) for first, ranks in alike.items())
        reaction.send(Workloads(self._assignment.generation, folded))


def _are_alike(one: Workload, other: Workload) -> bool:
    parts = ("own", "own_quartile", "loading", "backward", "mean_own")
    differences = (abs(getattr(one, part) - getattr(other, part)) for part in parts)
    return (
        (one.waits, one.partners) == (other.waits, other.partners)
        and isclose(one.step, other.step, rel_tol=_ALIKE_WITHIN)
        and max(differences) <= _ALIKE_WITHIN * one.own
    )

"""Workers' meetings in the TCPStore, folded so that one worker goes there for the whole host."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from meshcoord_agent.core.effects import Answer
from meshcoord_agent.core.reaction import NEVER, Reaction
from meshcoord_protocol.worker import Delegation, Meet, Met

# A worker that is later than this goes by itself, so that the others can name it as absent.
_GATHERING_SECONDS = 2.0


class _Waiter(NamedTuple):
    rank: int
    number: int
    request: Meet


class HostMeetings:
    def __init__(self, ranks: range) -> None:
        self.deadline = NEVER
        self._ranks = ranks
        self._times_come = Counter[int]()
        self._gathered: list[_Waiter] = []
        # By the rank that speaks for them.
        self._delegated: dict[int, list[_Waiter]] = {}

    def arrive(self, reaction: Reaction, number: int, rank: int, request: Meet) -> None:
        self._times_come[rank] += 1
        self._gathered.append(_Waiter(rank, number, request))
        self.deadline = min(self.deadline, reaction.now + _GATHERING_SECONDS)
        if all(self._times_come[other] >= self._times_come[rank] for other in self._ranks):
            self.deadline = reaction.now

    def withdraw(self, number: int) -> None:
        self._gathered = [waiter for waiter in self._gathered if waiter.number != number]

    def on_met(self, reaction: Reaction, rank: int, met: Met) -> None:
        for waiter in self._delegated.pop(rank, ()):
            reaction.do(Answer(waiter.number, met))

    def proceed(self, reaction: Reaction) -> None:
        if reaction.now < self.deadline:
            return
        by_call: dict[str, list[_Waiter]] = {}
        for waiter in sorted(self._gathered):
            by_call.setdefault(waiter.request.call, []).append(waiter)
        self._gathered, self.deadline = [], NEVER
        for alike in by_call.values():
            first, *others = alike
            self._delegated[first.rank] = others
            ranks, gpus = zip(*((each.rank, each.request.gpu) for each in alike), strict=True)
            reaction.do(Answer(first.number, Delegation(ranks, gpus)))

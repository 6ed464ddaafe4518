"""Workers' questions about decided values, folded into one message for the host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from meshcoord_agent.core.effects import Answer
from meshcoord_agent.core.reaction import NEVER, Reaction
from meshcoord_protocol.agent import Recall
from meshcoord_protocol.job import Decided
from meshcoord_protocol.limits import MAX_VALUES, check_range
from meshcoord_protocol.worker import RecallValue


class _Waiter(NamedTuple):
    question: RecallValue
    deadline: float


class DecidedValueRequests:
    def __init__(self, known: Mapping[str, bytes]) -> None:
        self._known = known
        # By the number of the request.
        self._waiters: dict[int, _Waiter] = {}

    @property
    def deadline(self) -> float:
        return min((waiter.deadline for waiter in self._waiters.values()), default=NEVER)

    def ask(self, reaction: Reaction, number: int, question: RecallValue) -> None:
        """Raises UsageError if too many values are being asked for."""
        if question.name in self._known:
            reaction.do(Answer(number, Decided(question.name, self._known[question.name])))
            return
        asked = self._names()
        check_range("the number of values asked for", len({*asked, question.name}), 0, MAX_VALUES)
        self._waiters[number] = _Waiter(question, reaction.now + question.timeout)
        if question.name not in asked:
            self.resend(reaction)

    def withdraw(self, number: int) -> None:
        self._waiters.pop(number, None)

    def on_answer(self, reaction: Reaction, answer: Decided) -> None:
        for number, waiter in list(self._waiters.items()):
            if waiter.question.name == answer.name:
                self._answer(reaction, number, answer)

    def resend(self, reaction: Reaction) -> None:
        if names := self._names():
            reaction.send(Recall(names))

    def proceed(self, reaction: Reaction) -> None:
        for number, (question, deadline) in list(self._waiters.items()):
            if reaction.now >= deadline:
                refusal = f"the coordinator did not answer in {question.timeout:g} s"
                self._answer(reaction, number, Decided(question.name, refusal=refusal))

    def _names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(waiter.question.name for waiter in self._waiters.values()))

    def _answer(self, reaction: Reaction, number: int, answer: Decided) -> None:
        del self._waiters[number]
        reaction.do(Answer(number, answer))

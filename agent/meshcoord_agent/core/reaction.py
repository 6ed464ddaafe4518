"""The core's reaction to one event: what it may read, and the effects that it has asked for."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from meshcoord_agent.core.effects import Effect, Say, Send
from meshcoord_agent.core.events import StepCounter
from meshcoord_protocol.agent import AgentUpdate

# The deadline of something that waits for no time.
NEVER = inf


class Reaction:
    """The handle that each part of the core is given, for one event."""

    def __init__(self, now: float, counters: Sequence[StepCounter]) -> None:
        self.now = now
        # By local rank.
        self.counters = counters
        self.effects: list[Effect] = []

    def do(self, effect: Effect) -> None:
        self.effects.append(effect)

    def say(self, message: str, is_routine: bool = False) -> None:
        self.do(Say(message, is_routine))

    def say_of_job(self, message: str, is_routine: bool = False) -> None:
        self.do(Say(message, is_routine, is_jobs=True))

    def send(self, update: AgentUpdate) -> None:
        self.do(Send(update))

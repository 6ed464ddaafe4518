"""Asking a run's agents for their workers' output. None of it passes through the job's core."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace

from meshcoord_common.condition import Condition
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.jobs.outbox import Outbox
from meshcoord_protocol.agent import LogChunk, Profile, ReadLog
from meshcoord_protocol.failure import Failure
from meshcoord_protocol.storage import Plan
from meshcoord_protocol.text import one_line

_CAUSE_BYTES = 2**14
_ANSWER_SECONDS = 3.0
# Agents keep no more generations than this.
_MOST_PLANS = 4
# For a follower to get what an agent sent as it left.
_PARTING_SECONDS, _MOST_PARTING = 30.0, 256


class AgentLogs:
    def __init__(
        self, job: Job, outboxes: Mapping[str, Outbox], keep: Callable[[LogChunk], None]
    ) -> None:
        """`keep` stores the end of a cause's output."""
        self._job = job
        self._outboxes = outboxes
        self._keep = keep
        self._numbers = itertools.count(1)
        # By generation. They aren't stored, and the latest is a fair guess for any that we lack.
        self._plans: dict[int, Plan] = {}
        # By host and number.
        self._answers: dict[tuple[str, int], LogChunk | None] = {}
        self._for_cause: tuple[str, int] | None = None
        # By generation and rank.
        self._parting: dict[tuple[int, int], LogChunk] = {}
        self.state = Condition()

    def note_plan(self) -> None:
        job = self._job
        if job.plan and job.record.rendezvous and job.record.generation not in self._plans:
            self._plans[job.record.generation] = job.plan
            self._plans = dict(list(self._plans.items())[-_MOST_PLANS:])

    def plan_of(self, generation: int) -> Plan | None:
        return self._plans.get(generation, self._job.plan)

    def host_of(self, generation: int, rank: int) -> str:
        """Empty if there is no such rank."""
        plan = self.plan_of(generation)
        return plan.host_of(rank) if plan and rank < plan.world_size else ""

    def ask_for_cause(self, cause: Failure) -> None:
        if cause.rank is not None and (outbox := self._outboxes.get(cause.host)) is not None:
            self._for_cause = cause.host, (number := next(self._numbers))
            outbox.put(ReadLog(number, cause.generation, cause.rank, last=_CAUSE_BYTES))

    async def read(self, generation: int, rank: int, offset: int) -> LogChunk | None:
        """None if its agent doesn't answer, or doesn't have it."""
        answer = await self.ask(self.host_of(generation, rank), generation, rank, offset)
        if answer and answer.size is not None:
            return answer
        return self._parting.get((generation, rank))

    async def ask(
        self, host: str, generation: int, rank: int, offset: int, profile: Profile | None = None
    ) -> LogChunk | None:
        answer = None
        if (outbox := self._outboxes.get(host)) is not None:
            self._answers[key := (host, next(self._numbers))] = None
            outbox.put(ReadLog(key[1], generation, rank, offset, profile=profile))
            try:
                await self.state.until(
                    lambda: self._answers[key] or host not in self._outboxes, _ANSWER_SECONDS
                )
            finally:
                answer = self._answers.pop(key)
        return answer

    def on_chunk(self, host: str, chunk: LogChunk) -> None:
        chunk = replace(chunk, file=one_line(chunk.file), error=one_line(chunk.error))
        key = host, chunk.number
        is_its_own = host == self.host_of(chunk.generation, chunk.rank)
        if key in self._answers:
            self._answers[key] = chunk
        elif key == self._for_cause and chunk.size is not None and is_its_own:
            self._for_cause = None
            self._keep(replace(chunk, data=chunk.data[:_CAUSE_BYTES], is_closed=True))
        elif not chunk.number and is_its_own and len(self._parting) < _MOST_PARTING:
            self._parting[whose := (chunk.generation, chunk.rank)] = chunk
            asyncio.get_running_loop().call_later(_PARTING_SECONDS, self._parting.pop, whose, None)
        self.state.changed()

"""Keeps an eye on running workers: whether they make steps, and on request what they are doing."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import NoReturn

from meshcoord_agent.workers.group import Crew
from meshcoord_agent.workers.stacks import StackTaker
from meshcoord_agent.workers.step_counters import Steps
from meshcoord_protocol.agent import AgentUpdate, Inspect, Stacks
from meshcoord_protocol.failure import Activity, Stack
from meshcoord_protocol.job import Assignment, Progress

_SAMPLE_SECONDS = 1.0
_SAMPLES_PER_TIMEOUT = 8


class Lookout:
    def __init__(
        self,
        assignment: Assignment,
        crew: Crew,
        steps: Steps,
        hang_timeout: float | None,
        send: Callable[[AgentUpdate], None],
        on_change: Callable[[], None],
    ) -> None:
        self.stalled = False
        self._assignment = assignment
        self._crew = crew
        self._steps = steps
        self._hang_timeout = hang_timeout
        self._send = send
        self._on_change = on_change
        self._progress: Progress | None = None
        self._taker = StackTaker(crew.on_dying)
        self._tasks: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def watching(self, socket_name: str) -> AsyncIterator[None]:
        async with self._taker.listening(socket_name):
            sampling = asyncio.create_task(self._sample())
            try:
                yield
            finally:
                sampling.cancel()

    def begin_afresh(self) -> None:
        """Workers may have been waiting at a barrier for the coordinator to come back."""
        self._steps.forgive()
        self.stalled, self._progress = False, None

    def inspect(self, order: Inspect) -> None:
        self._tasks.add(task := asyncio.create_task(self._answer(order)))
        task.add_done_callback(self._tasks.discard)

    async def _sample(self) -> NoReturn:
        timeout, crew = self._hang_timeout, self._crew
        interval = min(_SAMPLE_SECONDS, timeout / _SAMPLES_PER_TIMEOUT if timeout else 1)
        while True:
            await asyncio.sleep(interval)
            self._steps.sample(interval)
            crew.oom_kills.lately()
            if timeout and self._steps.any_stalled(crew.living, timeout) != self.stalled:
                self.stalled = not self.stalled
                self._on_change()
            pace = self._steps.pace if self._assignment.host_rank == 0 else None
            if pace and (news := Progress(self._assignment.generation, *pace)) != self._progress:
                self._progress = news
                self._send(replace(news, age=self._steps.age))

    async def _answer(self, order: Inspect) -> None:
        crew = self._crew
        pids = {local_rank: crew.workers[local_rank].pid for local_rank in crew.living}
        taken = dict(zip(pids, await self._taker.take(pids), strict=True))
        ranks: dict[Stack, list[int]] = defaultdict(list)
        for local_rank, rank in enumerate(crew.ranks):
            no_stack = Activity.EXITED if local_rank in crew.workers else Activity.UNKNOWN
            frames, activity = taken.get(local_rank, ((), no_stack))
            ranks[Stack((), frames, activity, self._steps.calls(local_rank))].append(rank)
        stacks = tuple(replace(stack, ranks=tuple(alike)) for stack, alike in ranks.items())
        self._send(Stacks(order.generation, order.number, stacks))

"""The shell around one job's core: it connects it to a clock, the store and agents' streams."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Container, Iterable
from dataclasses import replace
from functools import partial

from meshcoord_common.condition import Condition
from meshcoord_common.rpc.transport import Unreachable
from meshcoord_coordinator.core.inputs import (
    Attached,
    Detached,
    Input,
    Received,
    StacksRequested,
    Tick,
)
from meshcoord_coordinator.core.machine import advance
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import Change, EventKind, PendingEvent
from meshcoord_coordinator.jobs.agent_logs import AgentLogs
from meshcoord_coordinator.jobs.announcer import Announcer, OnEvent
from meshcoord_coordinator.jobs.commit_queue import CommitQueue
from meshcoord_coordinator.jobs.outbox import Outbox
from meshcoord_coordinator.jobs.timeline import Timeline
from meshcoord_coordinator.stores import schema
from meshcoord_coordinator.views.status import summary
from meshcoord_protocol.agent import (
    AgentMessage,
    AgentUpdate,
    BarrierResult,
    Inspect,
    LogChunk,
    Order,
    Welcome,
)
from meshcoord_protocol.failure import Stack
from meshcoord_protocol.job import Decided, Phase
from meshcoord_protocol.operator import Chapter, Event, JobStatus

log = logging.getLogger(__name__)
# An agent that embeds the coordinator sets up no logging, and tells the news itself.
log.addHandler(logging.NullHandler())

MAX_EVENTS = 1000
_BAD_NEWS = (
    EventKind.FAILURE,
    EventKind.FAILED,
    EventKind.LOST,
    EventKind.REFUSED,
    EventKind.WARNING,
    EventKind.STUCK,
    EventKind.STRAGGLER,
    EventKind.NON_FINITE,
)

# These rest on nothing that is stored, bar decided values, so they need not wait for the store.
_UNSTORED = (BarrierResult, Decided, Inspect)


class JobRunner:
    def __init__(
        self,
        job: Job,
        events: list[Event],
        timeline: Timeline,
        commits: CommitQueue,
        on_end: Callable[[JobRunner], None],
        on_event: OnEvent | None = None,
    ) -> None:
        self.job = job
        self.timeline = timeline
        # Set once the outcome has been committed.
        self.ended = asyncio.Event()
        self._commit_queue = commits
        self._on_end = on_end
        self._outboxes: dict[str, Outbox] = {}
        self.logs = AgentLogs(job, self._outboxes, self._keep_log)
        self.announcer = Announcer(job, on_event)
        self._timer: asyncio.TimerHandle | None = None
        self._events = deque(events)
        self._committed_events = self.next_sequence
        self._state = Condition()
        self._committed = self._uncommitted = self._uncommitted_values = 0
        self._is_retired = self._is_forgotten = False
        if job.record.outcome:
            self.ended.set()

    @property
    def all_events(self) -> tuple[Event, ...]:
        return tuple(self._events)

    @property
    def next_sequence(self) -> int:
        return self._events[-1].sequence + 1 if self._events else 0

    def attach(
        self, joined: Attached, term: int, embedded: bool = False, is_back: bool = False
    ) -> Outbox:
        """Take a new stream. An agent that `is_back` is welcomed before the store is written."""
        host, run_id = joined.host, self.job.record.run_id
        if (replaced := self._outboxes.get(host.id)) is not None:
            replaced.close()
        outbox = self._outboxes[host.id] = Outbox()
        welcome = Welcome(run_id, host.id, term, embedded)
        if is_back:
            outbox.put(welcome)
        self.apply(joined, first=None if is_back else (host.id, welcome))
        return outbox

    def receive(self, host: str, outbox: Outbox, message: AgentMessage) -> None:
        update = message.body
        if self._outboxes.get(host) is not outbox or not isinstance(update, AgentUpdate):
            return
        self.announcer.on_heard(host)
        if isinstance(update, LogChunk):
            self.logs.on_chunk(host, update)
        else:
            self.apply(Received(host, update, message.holdings_first))

    def detach(self, broken: Detached, outbox: Outbox) -> None:
        if self._outboxes.get(broken.host) is outbox:
            del self._outboxes[broken.host]
            self.announcer.on_detach(broken.host)
            self.logs.state.changed()
            self.apply(broken)

    def apply(self, happened: Input, first: tuple[str, Order] | None = None) -> None:
        if self._is_retired:
            return
        change = advance(self.job, happened, asyncio.get_running_loop().time())
        chapters = self.timeline.follow(change)
        if first or chapters or not change.is_empty:
            self._carry_out(change, chapters, first)
        self._state.changed()
        self._set_timer()

    def summary(self) -> JobStatus:
        record, chapters = self.job.record, self.timeline.chapters
        status = replace(summary(self.job, asyncio.get_running_loop().time()), time=time.time())
        status = self.timeline.add_to(status)
        should_step = record.phase is Phase.RUNNING and (
            record.makes_steps or record.spec.hang_timeout or record.spec.hang_timeout_is_auto
        )
        # After a failover, its steps are in the history until rank 0's host has told of them again.
        has_no_step = not status.progress and chapters and not chapters[-1].steps
        if should_step and has_no_step and (started := chapters[-1].started):
            return replace(status, step_age=status.time - started)
        return status

    def broadcast(self, order: Order) -> None:
        _deliver((outbox, order) for outbox in self._outboxes.values())
        self._state.changed()

    def retire(self) -> None:
        """End every stream and every wait, since another coordinator may have the job now."""
        self._is_retired = True
        self.timeline.count_time()
        if self._timer:
            self._timer.cancel()
        for outbox in self._outboxes.values():
            outbox.close()
        self._state.changed()

    async def committed(self, unless: Callable[[], object]) -> bool:
        """Wait until the store has all that has happened so far. False if we gave up."""
        submitted = self._committed + self._uncommitted
        await self.until(lambda: self._committed >= submitted or unless())
        return self._committed >= submitted

    async def stacks(self) -> list[Stack]:
        """What every worker is doing now."""
        self.apply(StacksRequested())
        request = self.job.hang_check.stack_request
        assert request
        await self.until(lambda: request.deadline is None)
        return request.stacks

    def latest_events(self, kinds: Container[str], most: int) -> list[Event]:
        return [event for event in self._events if event.kind in kinds][-most:]

    async def events(self, follow: bool) -> AsyncIterator[Event]:
        wanted = 0
        while True:
            last_round = self.ended.is_set() or not follow
            for event in [e for e in self._events if wanted <= e.sequence < self._committed_events]:
                wanted = event.sequence + 1
                yield event
            if last_round:
                return
            wanted = max(wanted, self._events[0].sequence if self._events else 0)
            await self.until(partial(self._has_news, wanted))

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        await self._state.until(lambda: condition() or self._is_retired, timeout)
        if self._is_retired:
            raise Unreachable("the coordinator lost the lead before it could answer.")
        return bool(condition())

    def has_no_streams(self) -> bool:
        return not self._outboxes

    def forget(self) -> None:
        self._is_forgotten = True
        job, chapters = self.job, {each.generation: each for each in self.timeline.chapters}
        stored = schema.writes(
            job.record.run_id, job.record, job.plan, job.hosts, self._events, job.values, chapters
        )
        self._commit_queue.submit(schema.deletion(stored))

    def _carry_out(
        self, change: Change, chapters: dict[int, Chapter | None], first: tuple[str, Order] | None
    ) -> None:
        run_id = self.job.record.run_id
        events = [self._add_event(pending) for pending in change.events]
        dropped = [self._events.popleft() for _ in range(len(self._events) - MAX_EVENTS)]
        self._follow(change)
        writes = schema.writes(
            run_id, change.record, change.plan, change.hosts, events, change.values, chapters
        )
        if dropped:
            writes = {**writes, **schema.deletion(schema.writes(run_id, events=dropped))}
        # Streams are chosen now. One that attaches during the commit gets orders of its own.
        outgoing = [
            (outbox, order)
            for host, order in ([first] if first else []) + change.orders
            if (outbox := self._outboxes.get(host)) is not None
        ]
        self._uncommitted_values += len(change.values)
        if not self._uncommitted_values:
            _deliver(entry for entry in outgoing if isinstance(entry[1], _UNSTORED))
            outgoing = [entry for entry in outgoing if not isinstance(entry[1], _UNSTORED)]
        if writes or (outgoing and self._uncommitted):
            self._uncommitted += 1
            announce = partial(
                self._announce, change, outgoing, events, self.announcer.texts_for(events)
            )
            self._commit_queue.submit(
                writes, announce, can_wait=change.can_wait and not change.record
            )
        else:
            _deliver(outgoing)

    def _follow(self, change: Change) -> None:
        if change.record:
            self.logs.note_plan()
        if change.plan:
            self.announcer.review_deputy()
        verdict = self.job.record.verdict
        if verdict and any(event.kind is EventKind.FAILURE for event in change.events):
            self.logs.ask_for_cause(verdict.cause)

    def _keep_log(self, chunk: LogChunk) -> None:
        if not (self._is_retired or self._is_forgotten):
            writes = schema.writes(self.job.record.run_id, chapters=self.timeline.keep_log(chunk))
            self._commit_queue.submit(writes, can_wait=True)

    def _announce(
        self,
        change: Change,
        outgoing: list[tuple[Outbox, Order]],
        events: list[Event],
        announcements: list[str],
    ) -> None:
        self._committed += 1
        self._uncommitted -= 1
        self._uncommitted_values -= len(change.values)
        # First, since an agent that has heard the job's outcome stays for nothing more.
        self.announcer.announce(announcements)
        _deliver(outgoing)
        for event in events:
            self._log(event)
            self._committed_events = event.sequence + 1
        if change.record and change.record.outcome:
            self.ended.set()
            self._on_end(self)
        self._state.changed()

    def _log(self, event: Event) -> None:
        name = self.job.record.job
        level = logging.WARNING if event.kind in _BAD_NEWS else logging.INFO
        fields = {"job": name, "generation": event.generation, "event": event.kind}
        log.log(level, "job %s: %s: %s", name, event.kind, event.message, extra={"fields": fields})

    def _has_news(self, sequence: int) -> bool:
        return self.ended.is_set() or self._committed_events > sequence

    def _add_event(self, pending: PendingEvent) -> Event:
        sequence, kind = self.next_sequence, pending.kind.value
        event = Event(sequence, time.time(), pending.generation, kind, pending.message)
        self._events.append(event)
        return event

    def _set_timer(self) -> None:
        deadline = self.job.deadline
        if self._timer and self._timer.when() != deadline:
            self._timer.cancel()
            self._timer = None
        if deadline is not None and self._timer is None:
            self._timer = asyncio.get_running_loop().call_at(deadline, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.apply(Tick())


def _deliver(outgoing: Iterable[tuple[Outbox, Order]]) -> None:
    for outbox, order in outgoing:
        outbox.put(order)

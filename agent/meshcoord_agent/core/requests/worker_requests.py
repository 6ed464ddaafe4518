"""The answers to what one generation's workers ask of their agent."""

from __future__ import annotations

from collections.abc import Mapping

from meshcoord_agent.core.effects import Answer
from meshcoord_agent.core.reaction import NEVER, Reaction
from meshcoord_agent.core.requests.barrier import HostBarrier
from meshcoord_agent.core.requests.decided_values import DecidedValueRequests
from meshcoord_agent.core.requests.meetings import HostMeetings
from meshcoord_agent.core.settings import Settings
from meshcoord_agent.core.workers import SIGTERM_SPREAD, WorkerGroup, WorkerRecord, WorkerState
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Assignment, Layout, Report
from meshcoord_protocol.version import OURS
from meshcoord_protocol.worker import (
    Briefing,
    Done,
    EnterBarrier,
    Hello,
    Meet,
    Met,
    RecallValue,
    Reply,
    Request,
    Signalled,
    WorkerRequest,
)


class WorkerRequests:
    def __init__(
        self,
        settings: Settings,
        assignment: Assignment,
        workers: WorkerGroup,
        values: Mapping[str, bytes],
    ) -> None:
        self.barrier = HostBarrier(assignment)
        self.decided_values = DecidedValueRequests(values)
        # The planned restart that a worker has asked for.
        self.restart: Layout | None = None
        # The lowest rank that someone else has sent SIGTERM, and that asks for all to stop.
        self.rank_asking_for_stop: int | None = None
        self._workers = workers
        self._meetings = HostMeetings(assignment.ranks)
        mesh_is_explicit = settings.mesh_is_explicit or assignment.mesh_was_replaced
        self._briefing = Briefing(assignment, settings.spec, mesh_is_explicit)
        self._ask_for_stop_at = NEVER
        # Requests that are answered once the generation halts, by their numbers.
        self._awaiting_halt: set[int] = set()

    @property
    def deadline(self) -> float:
        return min(
            self._ask_for_stop_at,
            self.barrier.deadline,
            self.decided_values.deadline,
            self._meetings.deadline,
        )

    def on_request(self, reaction: Reaction, number: int, request: WorkerRequest) -> None:
        try:
            worker = self._find_worker(request.local_rank)
            if reply := self._reply(reaction, number, worker, request.body):
                reaction.do(Answer(number, reply))
        except UsageError:
            reaction.do(Answer(number, None))

    def on_hang_up(self, reaction: Reaction, number: int) -> None:
        self.barrier.leave(reaction, number)
        self.decided_values.withdraw(number)
        self._meetings.withdraw(number)
        self._awaiting_halt.discard(number)

    def resend(self, reaction: Reaction) -> None:
        self.barrier.resend(reaction)
        self.decided_values.resend(reaction)

    def proceed(self, reaction: Reaction, is_halting: bool) -> None:
        self.barrier.proceed(reaction)
        self.decided_values.proceed(reaction)
        self._meetings.proceed(reaction)
        if reaction.now >= self._ask_for_stop_at:
            self.rank_asking_for_stop = min(w.rank for w in self._workers.all if w.got_sigterm)
            self._ask_for_stop_at = NEVER
        while is_halting and self._awaiting_halt:
            reaction.do(Answer(self._awaiting_halt.pop(), Done()))

    def _find_worker(self, local_rank: int) -> WorkerRecord:
        for worker in self._workers.all:
            if worker.local_rank == local_rank and worker.state is not WorkerState.NOT_STARTED:
                return worker
        raise UsageError(f"there is no local rank {local_rank}.")

    def _reply(
        self, reaction: Reaction, number: int, worker: WorkerRecord, request: Request | None
    ) -> Reply | None:
        """Take a request. None means that its answer comes later."""
        match request:
            case Hello(_, version) if version.protocol != OURS.protocol:
                reaction.say(
                    f"rank {worker.rank} has imported {version}, but its agent is {OURS}. "
                    "Install the agent's version in the script's Python."
                )
                raise UsageError("it speaks another protocol.")
            case Hello(is_init):
                worker.called_init |= is_init
                return self._briefing
            case Report():
                worker.report = request
            case Signalled():
                worker.got_sigterm = True
                # If the agent is signalled next, the host leaves, and the job needs no request.
                self._ask_for_stop_at = min(self._ask_for_stop_at, reaction.now + SIGTERM_SPREAD)
            case EnterBarrier():
                self.barrier.enter(reaction, number, worker.rank, request)
                return None
            case RecallValue():
                self.decided_values.ask(reaction, number, request)
                return None
            case Meet():
                self._meetings.arrive(reaction, number, worker.rank, request)
                return None
            case Met():
                self._meetings.on_met(reaction, worker.rank, request)
            case Layout():
                self.restart = self.restart or request
                self._awaiting_halt.add(number)
                return None
        return Done()

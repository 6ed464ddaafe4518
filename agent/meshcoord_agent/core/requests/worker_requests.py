"""The answers to what one generation's workers ask of their agent."""

from __future__ import annotations

from collections.abc import Mapping

from meshcoord_agent.core.effects import Answer, PreloadLess
from meshcoord_agent.core.requests.barrier import HostBarrier
from meshcoord_agent.core.requests.decided_values import DecidedValueRequests
from meshcoord_agent.core.requests.meetings import HostMeetings
from meshcoord_agent.core.settings import Settings
from meshcoord_agent.core.transition import NEVER, Transition
from meshcoord_agent.core.workers import SIGTERM_SPREAD, WorkerGroup, WorkerRecord, WorkerState
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Assignment, Layout, Report
from meshcoord_protocol.worker import (
    Briefing,
    Done,
    EnterBarrier,
    Hello,
    Meet,
    Met,
    Raised,
    RecallValue,
    Reply,
    Request,
    Signalled,
    WentCold,
    WorkerRequest,
)

# For other hosts to reach an import that we can't serve, so that one restart does for all.
_PEERS_SPREAD = 2.0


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
        self._ask_for_restart_at = self._ask_for_stop_at = NEVER
        # Requests that are answered once the generation halts, by their numbers.
        self._awaiting_halt: dict[int, tuple[WorkerRecord, Request]] = {}

    @property
    def deadline(self) -> float:
        return min(
            self._ask_for_restart_at,
            self._ask_for_stop_at,
            self.barrier.deadline,
            self.decided_values.deadline,
            self._meetings.deadline,
        )

    def on_request(self, transition: Transition, number: int, request: WorkerRequest) -> None:
        try:
            worker = self._find_worker(request.local_rank)
            if reply := self._reply(transition, number, worker, request.body):
                transition.do(Answer(number, reply))
        except UsageError:
            transition.do(Answer(number, None))

    def on_hang_up(self, transition: Transition, number: int) -> None:
        self.barrier.leave(transition, number)
        self.decided_values.withdraw(number)
        self._meetings.withdraw(number)
        self._awaiting_halt.pop(number, None)

    def resend(self, transition: Transition) -> None:
        self.barrier.resend(transition)
        self.decided_values.resend(transition)

    def proceed(self, transition: Transition, is_halting: bool) -> None:
        self.barrier.proceed(transition)
        self.decided_values.proceed(transition)
        self._meetings.proceed(transition)
        if transition.now >= self._ask_for_restart_at:
            self.restart, self._ask_for_restart_at = self.restart or Layout(), NEVER
        if transition.now >= self._ask_for_stop_at:
            self.rank_asking_for_stop = min(w.rank for w in self._workers.all if w.got_sigterm)
            self._ask_for_stop_at = NEVER
        while is_halting and self._awaiting_halt:
            number, (worker, request) = self._awaiting_halt.popitem()
            if isinstance(request, WentCold):
                worker.expect_exit()  # It ends itself.
            transition.do(Answer(number, Done()))

    def _find_worker(self, local_rank: int) -> WorkerRecord:
        for worker in self._workers.all:
            if worker.local_rank == local_rank and worker.state is not WorkerState.NOT_STARTED:
                return worker
        raise UsageError(f"there is no local rank {local_rank}.")

    def _reply(
        self, transition: Transition, number: int, worker: WorkerRecord, request: Request | None
    ) -> Reply | None:
        """Take a request. None means that its answer comes later."""
        match request:
            case Hello(is_init):
                worker.called_init |= is_init
                if not worker.is_failing:
                    worker.raised = None
                return self._briefing
            case Report():
                worker.report = request
            case Raised():
                self._workers.on_raised(transition, worker, request)
            case Signalled():
                worker.got_sigterm = True
                # If the agent is signalled next, the host leaves, and the job needs no request.
                self._ask_for_stop_at = min(self._ask_for_stop_at, transition.now + SIGTERM_SPREAD)
            case EnterBarrier():
                self.barrier.enter(transition, number, worker.rank, request)
                return None
            case RecallValue():
                self.decided_values.ask(transition, number, request)
                return None
            case Meet():
                self._meetings.arrive(transition, number, worker.rank, request)
                return None
            case Met():
                self._meetings.on_met(transition, worker.rank, request)
            case Layout():
                self.restart = self.restart or request
                self._awaiting_halt[number] = (worker, request)
                return None
            case WentCold(module, reason, needs_restart):
                transition.do(PreloadLess(module, reason))
                if needs_restart:
                    soon = transition.now + _PEERS_SPREAD
                    self._ask_for_restart_at = min(self._ask_for_restart_at, soon)
                    self._awaiting_halt[number] = (worker, request)
                    return None
        return Done()

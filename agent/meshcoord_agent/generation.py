"""One generation on this host: start its workers, hear from them, and see the last of them out."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace

from meshcoord_agent.barrier import HostBarrier
from meshcoord_agent.console import Console
from meshcoord_agent.diagnosis import Diagnosis, diagnose, from_report
from meshcoord_agent.environment import runtime_variables, worker_variables
from meshcoord_agent.launcher import Launcher
from meshcoord_agent.network import interface_of
from meshcoord_agent.options import Options
from meshcoord_agent.recall import Recaller
from meshcoord_agent.template import channel
from meshcoord_agent.template.keeper import STORE
from meshcoord_agent.watched import Watched
from meshcoord_agent.worker_socket import worker_socket
from meshcoord_protocol.agent import HostStatus, News, Stage, Urgency, Welcome
from meshcoord_protocol.blame import likelier_cause
from meshcoord_protocol.errors import EXIT_FAILED, Error, UsageError
from meshcoord_protocol.job import Assignment, Failure, FailureKind, Layout, Report, Worker
from meshcoord_protocol.worker import (
    Briefing,
    Done,
    EnterBarrier,
    Hello,
    Raised,
    RecallValue,
    Reply,
    WentCold,
    WorkerRequest,
)

# For the rank that caused a failure to finish unwinding, when only its victims have been seen.
_PATIENT_SECONDS = 5.0
# From SIGTERM to SIGKILL, once a peer has failed.
_PROMPT_SECONDS = 1.0
# Reports are held this long, in the hope that the host's other workers are close behind.
_FOLD_SECONDS = 0.1


@dataclass(frozen=True)
class Surroundings:
    """What a generation uses that lasts longer than it does."""

    options: Options
    launcher: Launcher
    console: Console
    on_status: Callable[[], None]
    send: Callable[[News], None]


class Generation:
    def __init__(
        self, host: Surroundings, run: Welcome, assignment: Assignment, store: socket.socket | None
    ) -> None:
        """`store` is the rendezvous socket, on the first host."""
        self.number = assignment.generation
        self.barrier = HostBarrier(assignment, host.send)
        self.recaller = Recaller(host.send)
        self._host = host
        self._run = run
        self._assignment = assignment
        self._store = store

        self._stage = Stage.IDLE
        self._failure: Failure | None = None
        self._workers: dict[int, Worker] = {}
        self._exited: dict[int, int] = {}
        self._raised: dict[int, Raised] = {}
        self._restarting: dict[int, Layout] = {}
        self._last_words: dict[int, Callable[[], Future[bytes]]] = {}
        self._keeper: socket.socket | None = None

        self._urgency: Urgency | None = None
        self._stop_signal = signal.SIGTERM
        self._signalled = False
        self._quiet = False
        self._state = Watched()
        self.task = asyncio.create_task(self._supervise())

    @property
    def status(self) -> HostStatus:
        workers = tuple(self._workers.values())
        return HostStatus(
            self.number,
            self._stage,
            workers=workers,
            failure=self._failure,
            restart=next(iter(self._restarting.values()), None),
        )

    @property
    def is_working(self) -> bool:
        return not self.task.done() and len(self._exited) < len(self._assignment.ranks)

    def halt(self, urgency: Urgency, signum: signal.Signals = signal.SIGTERM) -> None:
        """Begin to end it, or hurry that along. `task` is done when no process is left."""
        if self._urgency is None:
            self._stop_signal = signum
        self._urgency = max(urgency, self._urgency or urgency)
        self._state.changed()

    def forward(self, signum: int) -> None:
        if self._keeper:
            channel.send(self._keeper, {"signal": signum, "whole_groups": False, "spare": []})

    async def _supervise(self) -> None:
        try:
            async with worker_socket(self._answer) as socket_name:
                if keeper := await self._get_keeper():
                    await self._run_workers(keeper, socket_name)
        except (Error, OSError) as error:
            self._fail(None, Diagnosis(FailureKind.INIT, str(error), EXIT_FAILED))
        finally:
            self.barrier.close()
            if self._store:
                self._store.close()
        self._stage = Stage.HALTED
        self._host.on_status()

    async def _get_keeper(self) -> socket.socket | None:
        """None if we are halted while the template is still importing."""
        getting = asyncio.create_task(self._host.launcher.new_keeper())
        getting.add_done_callback(lambda _: self._state.changed())
        await self._state.until(lambda: getting.done() or self._urgency is not None)
        if getting.cancel():
            await asyncio.wait([getting])
            return None
        return getting.result()

    async def _run_workers(self, keeper: socket.socket, socket_name: str) -> None:
        self._keeper = keeper
        listening = asyncio.create_task(self._listen(keeper))
        try:
            await self._start_children(keeper, socket_name)
            await self._await_halt()
            await self._ask_workers_to_exit(keeper)
        finally:
            self._signalled, self._keeper = True, None
            keeper.shutdown(socket.SHUT_WR)
            while not (await asyncio.wait([listening], timeout=10))[0]:
                self._host.console.say("still waiting for killed workers to leave the kernel")
            keeper.close()
            listening.result()

    async def _start_children(self, keeper: socket.socket, socket_name: str) -> None:
        options, assignment = self._host.options, self._assignment
        if self._store and assignment.rendezvous.hosted:
            where = {"address": assignment.rendezvous.address, "port": assignment.rendezvous.port}
            request = {"child": STORE, "expected": options.imports_torch, **where}
            channel.send(keeper, request, [self._store.fileno()])
            self._store.close()
        run_name = options.join.job if options.job_is_explicit else self._run.run_id
        interface = interface_of(assignment.address)
        for_runtime = runtime_variables(options.join.spec, assignment)
        for local_rank in range(len(assignment.ranks)):
            variables = worker_variables(assignment, local_rank, run_name, socket_name, interface)
            variables |= for_runtime | options.inventory.variables(assignment, local_rank)
            with contextlib.closing(self._host.console.open_streams()) as streams:
                self._last_words[local_rank] = streams.last_words
                channel.send(keeper, {"child": local_rank, "variables": variables}, streams.fds)
            # One at a time, so that neither side's buffer fills while the other is writing.
            await self._state.until(
                lambda: len(self._workers) == len(self._last_words) or self._urgency
            )
            if self._urgency:
                return

    async def _await_halt(self) -> None:
        await self._state.until(lambda: self._urgency or self._stage is Stage.FINISHED)
        if not await self._state.until(lambda: self._urgency, 2) and self._assignment.hosts > 1:
            self._host.console.say("this host's workers have finished; waiting for the other hosts")
        await self._state.until(lambda: self._urgency)

    async def _ask_workers_to_exit(self, keeper: socket.socket) -> None:
        await self._state.until(
            lambda: self._urgency is not Urgency.PATIENT or not self.is_working, _PATIENT_SECONDS
        )
        if self._urgency is Urgency.NOW or not self._workers:
            return
        self._signalled = True
        # Workers that asked for a restart are about to exit by themselves.
        leaving = [self._workers[local_rank].pid for local_rank in self._restarting]
        channel.send(keeper, {"signal": self._stop_signal, "whole_groups": True, "spare": leaving})
        self._state.changed()
        if self._urgency is Urgency.GRACEFUL:
            await self._wait_gracefully()
        if self._urgency is not Urgency.GRACEFUL:
            await self._state.until(
                lambda: self._quiet or self._urgency is Urgency.NOW, _PROMPT_SECONDS
            )

    async def _wait_gracefully(self) -> None:
        def over() -> bool:
            return self._quiet or self._urgency is not Urgency.GRACEFUL

        allowed = self._host.options.shutdown_timeout
        if not await self._state.until(over, min(allowed, 2)):
            self._host.console.say(f"waiting up to {allowed:g} s for the workers to exit")
        if not await self._state.until(over, allowed - 2):
            self._host.console.say("killing the workers; --shutdown-timeout would give them longer")

    async def _listen(self, keeper: socket.socket) -> None:
        while message := await channel.next_message(keeper):
            match message:
                case {"event": "started", "child": local_rank, "pid": pid}:
                    self._on_start(Worker(local_rank, pid))
                case {"event": "exited", "child": int(local_rank), "code": status}:
                    await self._on_exit(local_rank, status)
                case {"event": "exited"}:
                    self._break("the TCPStore process died")
                case {"event": "failed", "why": why}:
                    self._break(why)
                case {"event": "quiet"}:
                    self._quiet = True
                case {"event": "clean"}:
                    return self._blame_those_who_raised()
            self._state.changed()
        self._break("the keeper process died")
        self._host.launcher.sweep_after_keeper()
        return None

    def _on_start(self, worker: Worker) -> None:
        self._quiet = False
        self._workers[worker.local_rank] = worker
        if len(self._workers) == len(self._assignment.ranks):
            self._stage = Stage.RUNNING
            self._host.on_status()

    async def _on_exit(self, local_rank: int, status: int) -> None:
        if status == 0:
            self._raised.pop(local_rank, None)
            self.barrier.worker_finished(self._assignment.ranks[local_rank])
        elif not self._signalled:
            words = asyncio.wrap_future(self._last_words[local_rank]())
            await asyncio.wait([words], timeout=1)  # The console may be stuck behind its reader.
            raised = self._raised.pop(local_rank, None)
            self._fail(
                local_rank, diagnose(status, words.result() if words.done() else b"", raised)
            )
        self._exited[local_rank] = status
        if not (self.is_working or any(self._exited.values()) or self._urgency):
            self._stage = Stage.FINISHED
            self._host.on_status()

    def _blame_those_who_raised(self) -> None:
        """They were already failing when we ended them."""
        for local_rank, raised in self._raised.items():
            self._fail(local_rank, from_report(raised))

    def _break(self, why: str) -> None:
        if not self._signalled:
            self._fail(None, Diagnosis(FailureKind.INIT, why, EXIT_FAILED))
        self.halt(Urgency.NOW)

    def _fail(self, local_rank: int | None, how: Diagnosis) -> None:
        rank = None if local_rank is None else self._assignment.ranks[local_rank]
        failure = Failure(
            self.number, how.kind, self._run.host_id, rank, how.detail, how.exit_code, how.lost_peer
        )
        if (likelier := likelier_cause(self._failure, failure)) is not self._failure:
            self._failure = likelier
            self._host.on_status()

    async def _answer(self, request: WorkerRequest) -> Reply:
        local_rank, options = request.local_rank, self._host.options
        if local_rank not in self._last_words:
            raise UsageError(f"there is no local rank {local_rank}.")
        await self._state.until(lambda: local_rank in self._workers)
        match request.body:
            case Hello():
                self._raised.pop(local_rank, None)
                explicit = options.mesh_is_explicit or self._assignment.mesh_was_replaced
                return Briefing(self._assignment, options.join.spec, explicit)
            case Report() as report:
                self._on_report(local_rank, report)
            case EnterBarrier() as entry:
                return await self.barrier.enter(self._assignment.ranks[local_rank], entry)
            case RecallValue(name, timeout):
                return await self.recaller.recall(name, timeout)
            case Raised() as raised if not self._signalled:
                self._raised[local_rank] = raised
            case Layout() as layout:
                self._restarting[local_rank] = layout
                self._host.on_status()
                await self._state.until(lambda: self._signalled)
            case WentCold(module, reason):
                self._host.launcher.preload_less(module, reason)
        return Done()

    def _on_report(self, local_rank: int, report: Report) -> None:
        self._workers[local_rank] = replace(self._workers[local_rank], report=report)
        complete = all(worker.report for worker in self._workers.values())
        delay = 0 if complete else _FOLD_SECONDS
        asyncio.get_running_loop().call_later(delay, self._host.on_status)

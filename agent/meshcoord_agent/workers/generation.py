"""One generation on this host: start its workers, hear from them, and see the last of them out."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from meshcoord_agent.config.options import Options
from meshcoord_agent.core.exit_diagnosis import Diagnosis
from meshcoord_agent.devices.health import Health
from meshcoord_agent.network import check_reachable
from meshcoord_agent.output.console import Console
from meshcoord_agent.output.log_files import LogFiles
from meshcoord_agent.template import channel
from meshcoord_agent.workers.barrier import HostBarrier
from meshcoord_agent.workers.decided_values import Recaller
from meshcoord_agent.workers.forward_signal import forward
from meshcoord_agent.workers.group import Crew
from meshcoord_agent.workers.server import worker_socket
from meshcoord_agent.workers.spawn_requests import SpawnRequests
from meshcoord_agent.workers.standby.pool import Standbys
from meshcoord_agent.workers.step_counters import Steps
from meshcoord_agent.workers.step_monitor import Lookout
from meshcoord_agent.workers.stop_sequence import Stopper
from meshcoord_agent.workers.template_process import KeeperProcess, TemplateProcess
from meshcoord_common.condition import Condition
from meshcoord_protocol import step_memory
from meshcoord_protocol.agent import AgentUpdate, HostStatus, Stage, Urgency, Welcome
from meshcoord_protocol.errors import EXIT_FAILED, Error, UsageError, exit_code_for_signal
from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.job import Assignment, Layout, Report, Worker
from meshcoord_protocol.text import named_ranks
from meshcoord_protocol.worker import (
    Briefing,
    Done,
    EnterBarrier,
    Hello,
    Raised,
    RecallValue,
    Reply,
    Signalled,
    WentCold,
    WorkerRequest,
)

# Reports are held this long, in the hope that the host's other workers are close behind.
_FOLD_SECONDS = 0.1
_SLOW_INIT_SECONDS = 5.0
# A scheduler that signals every process of a job may come to us this much later than to a worker.
_SIGTERM_SPREAD = 0.1
# For other hosts to reach an import that we can't serve, so that one restart does for all.
_PEERS_SPREAD = 2.0


@dataclass(frozen=True)
class Surroundings:
    """What a generation uses that lasts longer than it does."""

    options: Options
    template: TemplateProcess
    # None if the workers start cold, or are unlikely to start again.
    standbys: Standbys | None
    console: Console
    logs: LogFiles
    health: Health
    on_status: Callable[[], None]
    send: Callable[[AgentUpdate], None]
    # Rendezvous addresses that we know we can dial.
    reachable: set[str] = field(default_factory=set)


class Generation:
    def __init__(
        self, host: Surroundings, run: Welcome, assignment: Assignment, store: socket.socket | None
    ) -> None:
        """`store` is the rendezvous socket, on the first host."""
        self.number = assignment.generation
        self._host = host
        self._run = run
        self._assignment = assignment
        self._store = store
        self._stage = Stage.IDLE
        self._has_finished = self._is_leaving = False
        self._restart: Layout | None = None
        # Workers that someone else has sent SIGTERM, and that ask for a stop.
        self._got_sigterm: set[int] = set()
        self._asks_for_stop: int | None = None
        self._state = Condition()

        options, say = host.options, host.console.say
        self._crew = crew = Crew(assignment, run.host_id, host.on_status)
        self._steps = steps = Steps(len(assignment.ranks))
        alone, timeout = assignment.hosts == 1, options.shutdown_timeout
        self._stopper = Stopper(crew, steps, self._state, timeout, alone, say, host.on_status)
        hang_timeout = options.join.spec.hang_timeout
        self.lookout = Lookout(assignment, crew, steps, hang_timeout, host.send, host.on_status)
        self.barrier = HostBarrier(assignment, host.send)
        self.recaller = Recaller(host.send)
        self.task = asyncio.create_task(self._supervise())

    @property
    def status(self) -> HostStatus:
        crew = self._crew
        return HostStatus(
            self.number,
            self._stage,
            workers=tuple(crew.workers.values()),
            failure=crew.failure,
            restart=self._restart,
            exits=crew.exits,
            finished=self._has_finished,
            signalled=self._asks_for_stop,
            held_at=self._stopper.held_at,
            stalled=self.lookout.stalled,
        )

    @property
    def is_working(self) -> bool:
        return not self.task.done() and not self._crew.have_all_exited

    def halt(self, urgency: Urgency, stop_at: int | None = None) -> None:
        """Begin to end it, or hurry that along. `task` is done when no process is left."""
        self._stopper.ask(urgency, signal.SIGTERM, stop_at)

    def leave(self, urgency: Urgency, signum: signal.Signals) -> None:
        """`halt`, because the agent has been signalled."""
        self._is_leaving = True
        self._stopper.ask(urgency, signum, None)

    def forward(self, signum: signal.Signals) -> None:
        pids = [self._crew.workers[local_rank].pid for local_rank in self._crew.living]
        if not sum(forward(signum, pid) for pid in pids):
            self._host.console.say(f"got {signum.name}, and no worker has a handler for it")

    def repeat(self) -> None:
        """For a new stream, whose coordinator may know nothing of this."""
        self.barrier.repeat()
        self.recaller.repeat()
        self.lookout.begin_afresh()

    async def _supervise(self) -> None:
        options = self._host.options
        try:
            async with (
                worker_socket(self._answer, self._steps.fd) as socket_name,
                self.lookout.watching(socket_name),
            ):
                requests = SpawnRequests(options, self._assignment, self._run.run_id, socket_name)
                getting_ready = asyncio.create_task(self._get_ready(requests))
                if keeper := await self._unless_halted(getting_ready):
                    await self._run_workers(keeper, requests)
        except (Error, OSError) as error:
            self._crew.fail(None, Diagnosis(FailureKind.INIT, str(error), EXIT_FAILED))
        finally:
            self.barrier.close()
            self._steps.close()
            if self._store:
                self._store.close()
        if self._crew.failure:
            await self._host.health.check()  # In time for the next plan.
        self._stage = Stage.HALTED
        self._host.on_status()

    async def _get_ready(self, requests: SpawnRequests) -> KeeperProcess:
        there = self._assignment.rendezvous.address
        if there != self._assignment.address and there not in self._host.reachable:
            await check_reachable(self._assignment)
            self._host.reachable.add(there)
        standbys = self._host.standbys
        ahead = await standbys.take_keeper(requests.places) if standbys else None
        return ahead or await self._host.template.checked_keeper()

    async def _unless_halted(self, task: asyncio.Task[KeeperProcess]) -> KeeperProcess | None:
        task.add_done_callback(lambda _: self._state.changed())
        await self._state.until(lambda: task.done() or self._stopper.urgency)
        if task.cancel():
            await asyncio.wait([task])
            return None
        return task.result()

    async def _run_workers(self, process: KeeperProcess, requests: SpawnRequests) -> None:
        keeper, listening = process.channel, asyncio.create_task(self._listen(process))
        try:
            await self._start_children(keeper, requests)
            await self._await_halt()
            await self._stopper.run(
                lambda signum, pids: channel.send(keeper, {"signal": signum, "leaders": pids})
            )
        finally:
            self._crew.signalled.update(self._crew.output_tail)
            keeper.shutdown(socket.SHUT_WR)
            while not (await asyncio.wait([listening], timeout=10))[0]:
                self._host.console.say("still waiting for killed workers to leave the kernel")
            keeper.close()
            listening.result()

    async def _start_children(self, keeper: socket.socket, requests: SpawnRequests) -> None:
        host, crew = self._host, self._crew
        self._say_we_are_up()
        import_logs = host.standbys.follow_workers(requests.places) if host.standbys else []
        if self._store and self._assignment.rendezvous.hosted:
            channel.send(keeper, requests.store(), [self._store.fileno()])
            self._store.close()
        for local_rank, rank in enumerate(crew.ranks):
            logs = host.logs.for_worker(
                requests.run_name, self.number, rank, local_rank, host.console.say
            )
            crew.error_files[local_rank] = logs.error_file
            with contextlib.closing(host.console.open_streams(logs.tees)) as streams:
                crew.output_tail[local_rank] = streams.output_tail
                request = requests.worker(local_rank, logs) | {"streams": len(streams.fds)}
                channel.send(keeper, request, [*streams.fds, *import_logs[local_rank:][:1]])
            # One at a time, so that neither side's buffer fills while the other is writing.
            await self._state.until(
                lambda: len(crew.workers) == len(crew.output_tail) or self._stopper.urgency
            )
            if self._stopper.urgency:
                return

    def _say_we_are_up(self) -> None:
        """Before the first worker can print anything."""
        ours, job = self._assignment, self._host.options.join.job
        others = f", one of {ours.hosts}" if ours.hosts > 1 else ""
        self._host.console.say(
            f"job {job}, generation {self.number}: mesh {ours.mesh}, {ours.mode}, "
            f"{named_ranks(ours.ranks)} on host {self._run.host_id}{others}",
            is_routine=True,
        )

    async def _await_halt(self) -> None:
        def halted() -> bool:
            return self._stopper.urgency is not None

        await self._state.until(lambda: halted() or self._stage is Stage.FINISHED)
        if not await self._state.until(halted, 2) and self._assignment.hosts > 1:
            self._host.console.say(
                "this host's workers have finished; waiting for the other hosts", is_routine=True
            )
        await self._state.until(halted)

    async def _listen(self, keeper: KeeperProcess) -> None:
        while message := await channel.next_message(keeper.channel):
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
                    self._stopper.is_quiet = True
                case {"event": "clean"}:
                    return self._crew.blame_those_who_raised()
            self._state.changed()
        self._break("the keeper process died")
        self._host.template.sweep_after(keeper)
        return None

    def _on_start(self, worker: Worker) -> None:
        self._stopper.is_quiet = False
        self._crew.workers[worker.local_rank] = worker
        if len(self._crew.workers) == len(self._assignment.ranks):
            self._stage = Stage.RUNNING
            self._host.on_status()

    async def _on_exit(self, local_rank: int, status: int) -> None:
        crew, stopper = self._crew, self._stopper
        terminated = status in (-signal.SIGTERM, exit_code_for_signal(signal.SIGTERM))
        if terminated and not stopper.urgency:
            await self._state.until(lambda: stopper.urgency, _SIGTERM_SPREAD)
        if terminated and stopper.began_gracefully:
            crew.signalled.add(local_rank)
        was_asked = local_rank in self._got_sigterm or any(
            self._steps.has(local_rank, flag)
            for flag in (step_memory.SAW_STOP, step_memory.LEAVING)
        )
        if status == 0:
            self.barrier.worker_finished(crew.ranks[local_rank])
        await crew.on_exit(local_rank, status, was_asked)
        if not crew.have_finished:
            return
        # They may have exited from a handler of a SIGTERM that is about to reach us too.
        if stopper.urgency or not await self._state.until(
            lambda: self._is_leaving, _SIGTERM_SPREAD
        ):
            self._stage, self._has_finished = Stage.FINISHED, True
            self._host.on_status()

    def _break(self, why: str) -> None:
        if not self._crew.signalled:
            self._crew.fail(None, Diagnosis(FailureKind.INIT, why, EXIT_FAILED))
        self.halt(Urgency.NOW)

    async def _answer(self, request: WorkerRequest) -> Reply:
        local_rank, options, crew = request.local_rank, self._host.options, self._crew
        if local_rank not in crew.output_tail:
            raise UsageError(f"there is no local rank {local_rank}.")
        await self._state.until(lambda: local_rank in crew.workers)
        match request.body:
            case Hello(is_init):
                if is_init:
                    self._on_init(local_rank)
                crew.raised.pop(local_rank, None)
                explicit = options.mesh_is_explicit or self._assignment.mesh_was_replaced
                return Briefing(self._assignment, options.join.spec, explicit)
            case Report() as report:
                self._on_report(local_rank, report)
            case EnterBarrier() as entry:
                return await self.barrier.enter(crew.ranks[local_rank], entry)
            case RecallValue(name, timeout):
                return await self.recaller.recall(name, timeout)
            case Raised() as raised if local_rank not in crew.signalled:
                crew.raised[local_rank] = raised
            case Layout() as layout:
                await self._ask_for_restart(layout)
            case Signalled():
                self._got_sigterm.add(local_rank)
                asyncio.get_running_loop().call_later(_SIGTERM_SPREAD, self._ask_for_stop)
            case WentCold(module, reason, needs_restart):
                if self._host.standbys:
                    self._host.standbys.on_mismatch(module, reason)
                self._host.template.preload_less(module, reason)
                if needs_restart:
                    await self._state.until(lambda: self._stopper.urgency, _PEERS_SPREAD)
                    await self._ask_for_restart(Layout())
                    crew.signalled.add(local_rank)  # It ends itself.
        return Done()

    async def _ask_for_restart(self, layout: Layout) -> None:
        self._restart = self._restart or layout
        self._host.on_status()
        await self._state.until(lambda: self._stopper.urgency)

    def _ask_for_stop(self) -> None:
        self._asks_for_stop = self._crew.ranks[min(self._got_sigterm)]
        self._host.on_status()

    def _on_init(self, local_rank: int) -> None:
        def tell_if_still_there() -> None:
            if not workers[local_rank].report and not self.task.done():
                self._host.on_status()

        workers = self._crew.workers
        workers[local_rank] = replace(workers[local_rank], called_init=True)
        asyncio.get_running_loop().call_later(_SLOW_INIT_SECONDS, tell_if_still_there)

    def _on_report(self, local_rank: int, report: Report) -> None:
        workers = self._crew.workers
        workers[local_rank] = replace(workers[local_rank], report=report)
        delay = 0 if all(worker.report for worker in workers.values()) else _FOLD_SECONDS
        asyncio.get_running_loop().call_later(delay, self._host.on_status)

"""The shell around the agent's core: it feeds the core events, and carries out its effects."""

from __future__ import annotations

import asyncio
import os
import socket
import traceback
from collections import deque
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from meshcoord_agent.checks.host import Checks
from meshcoord_agent.compiled.caches import Caches
from meshcoord_agent.compiled.folders import find_folders
from meshcoord_agent.config.drift_fingerprint import arguments, traits
from meshcoord_agent.config.launch_context import ends_its_container
from meshcoord_agent.config.options import Options
from meshcoord_agent.config.rendezvous_port import RendezvousPort
from meshcoord_agent.connection.announcements import Announcements
from meshcoord_agent.connection.leader_lookup import Coordinators
from meshcoord_agent.connection.stream import CoordinatorStream
from meshcoord_agent.core import effects, events
from meshcoord_agent.core.machine import AgentCore
from meshcoord_agent.core.reaction import NEVER
from meshcoord_agent.core.settings import Settings
from meshcoord_agent.devices.health import HealthProbe
from meshcoord_agent.network.ports import listen_for_workers, reserve_port
from meshcoord_agent.network.reachability import NobodyListens
from meshcoord_agent.output.console import Console
from meshcoord_agent.output.log_files import LogFiles
from meshcoord_agent.script.find_module import find_module
from meshcoord_agent.snapshots.disk.gate import StartGate
from meshcoord_agent.snapshots.host import HostSnapshots
from meshcoord_agent.snapshots.peers.host import Port
from meshcoord_agent.warm.standby_pool import Standbys
from meshcoord_agent.warm.template_process import TemplateProcess
from meshcoord_agent.workers.generation import GenerationProcesses, HostResources
from meshcoord_agent.workers.rank_logs import RankLogs
from meshcoord_common.background import BackgroundTasks
from meshcoord_common.rpc.credentials import HOW_TO_SHARE
from meshcoord_protocol.address import Address
from meshcoord_protocol.agent import Halt, Notice, Order, Prepare, ReadLog, StopJob, Welcome
from meshcoord_protocol.errors import EXIT_SUCCEEDED, Error, OutcomeUnknown, Unauthenticated
from meshcoord_protocol.job import Outcome, Runtime

if TYPE_CHECKING:
    from meshcoord_coordinator.embed import SharedPort


class Agent:
    """The core's connections: the stream, the timer, the health probe and the workers."""

    def __init__(
        self,
        options: Options,
        coordinators: Coordinators,
        template: TemplateProcess,
        console: Console,
        logs: LogFiles,
        shared_port: SharedPort | None,
    ) -> None:
        """`shared_port` is that of a coordinator that we embed for other hosts too."""
        self._shared_port = shared_port
        self._options = options
        self._find_token, self._has_lacked_token = coordinators.token, False
        self._template = template
        self._console = console
        self._loop = asyncio.get_running_loop()
        self._outcome: asyncio.Future[Outcome] = self._loop.create_future()

        host = replace(options.join.host, traits=traits(options), arguments=arguments(options))
        join = replace(options.join, host=host)
        join = replace(join, has_coordinator=join.has_coordinator or shared_port is not None)
        settings = Settings(
            join.job,
            join.spec,
            join.host.accelerators,
            options.shutdown_timeout,
            options.mesh_is_explicit,
            is_wrapped=options.command.may_be_shell,
            if_no_coordinator=options.coordinator_location.if_missing,
            shares_terminal=options.launcher is not None,
            awaits_leftovers=ends_its_container(os.environ),
        )
        self._core = AgentCore(settings, self._loop.time())
        self._events: deque[events.Event] = deque()
        self._timer: asyncio.TimerHandle | None = None

        self._stream = CoordinatorStream(
            replace(coordinators, token=self._token),
            join,
            self._on_order,
            self._on_stream_error,
            lambda: self._core.memory.known,
        )
        self._health = HealthProbe(options.inventory, self.handle)
        self._standbys: Standbys | None = None
        if options.is_warm and options.expects_restarts:
            self._standbys = Standbys(options, template, console.say)
        self._rank_logs = RankLogs(self._stream.send)
        self._resources = HostResources(
            options, template, self._standbys, console, logs, self._rank_logs
        )
        self._checks = Checks(options, self._stream.send)
        self._announcements = Announcements(options.on_event or "", join.job, console.say)
        # Of the run that has welcomed us.
        self.run_id = ""
        self._processes: GenerationProcesses | None = None
        self._rendezvous: socket.socket | None = None
        # For the run that has welcomed us.
        self._snapshots: HostSnapshots | None = None
        self._caches = Caches({})
        self._gate: StartGate | None = None
        self._tasks = BackgroundTasks(on_crash=self._fail)

    @property
    def is_leaving(self) -> bool:
        """Whether it was signalled to end."""
        return self._core.is_leaving

    @property
    def is_spare(self) -> bool:
        return self._core.is_spare

    async def run(self) -> Outcome:
        """Take part in the job. Raises an Error if we are refused, or find no coordinator."""
        self._loop.set_exception_handler(self._report_crash)
        self._tasks.start(self._stream.run())
        try:
            outcome = await self._outcome
            if not self.is_leaving:
                self._announcements.on_end_alone(outcome, self._core.generation)
            return outcome
        except OutcomeUnknown as unknown:
            self._announcements.on_end_alone(unknown, self._core.generation)
            raise
        finally:
            await self._checks.close()
            await self._rank_logs.close()
            if self._processes:
                self._processes.release()
            if self._standbys:
                await self._standbys.close()
            if self._snapshots:
                await self._snapshots.close()
            await self._stream.flush(timeout=1)
            self._tasks.cancel()
            await self._announcements.close()

    def stop_job(self, why: str) -> None:
        self._stream.send(StopJob(why))

    def handle(self, event: events.Event) -> None:
        """Pass an event to the core. One that an effect causes waits for the other effects."""
        if self._gate and isinstance(event, events.EndingSignal):
            self._gate.disk.on_signalled()
        self._events.append(event)
        if len(self._events) > 1 or self._outcome.done():
            return
        try:
            while self._events:
                counters = self._processes.read_counters() if self._processes else ()
                for effect in self._core.advance(self._events[0], self._loop.time(), counters):
                    self._perform(effect)
                self._events.popleft()
            self._set_timer()
        except Exception as error:
            self._fail(error)

    def _perform(self, effect: effects.Effect) -> None:
        match effect:
            case effects.Send(update):
                self._stream.send(update)
            case effects.ForgetRun():
                self._stream.forget_run()
            case effects.Say(message, is_routine, is_jobs):
                self._console.say(message, is_routine, is_jobs)
            case effects.ShowProgress(message, is_worth_a_line):
                self._console.progress(message, is_worth_a_line)
            case effects.CheckHealth():
                self._health.check()
            case effects.OpenRendezvous(order):
                self._open_rendezvous(order)
            case effects.CloseRendezvous():
                assert self._rendezvous
                self._rendezvous.close()
                self._rendezvous = None
            case effects.OpenGeneration():
                self._open_generation(effect)
            case effects.PrepareAsSpare():
                if self._standbys:
                    self._standbys.wait_as_spare()
            case effects.ForSnapshots(order):
                assert self._snapshots
                self._snapshots.on_order(order)
            case effects.HandOver(to_peer):
                self._tasks.start(self._hand_over(to_peer))
            case effects.FinishOnDisk(ending):
                self._tasks.start(self._finish_on_disk(ending))
            case effects.Exit(ending):
                self._tell_of_lost_snapshot(ending)
                if isinstance(ending, Outcome):
                    self._outcome.set_result(ending)
                else:
                    self._fail(ending)
            case _:
                assert self._processes
                self._processes.perform(effect)

    def _open_rendezvous(self, order: Prepare) -> None:
        port = self._options.rendezvous_port.number
        hosted = self._options.join.spec.runtime is not Runtime.JAX and bool(find_module("torch"))
        hosted = hosted and not self._options.rendezvous_port.is_rank_0s
        try:
            self._rendezvous = _take_port(order.address, self._options.rendezvous_port, hosted)
        except OSError as error:
            why = f"can't listen on {Address(order.address, port)}: {os.strerror(error.errno or 0)}"
            if port:
                why += ". Choose another --rendezvous-port"
            self.handle(events.RendezvousFailed(order, why))
        else:
            shared = self._shared_port.number if self._shared_port and hosted and not port else 0
            port = self._rendezvous.getsockname()[1]
            self.handle(events.RendezvousOpened(order, port, hosted, shared))

    def _open_generation(self, order: effects.OpenGeneration) -> None:
        if self._processes:
            self._processes.release()
        self._console.log.fields["generation"] = order.assignment.generation
        if self._shared_port and (there := order.assignment.rendezvous).hosted:
            self._shared_port.lead_to(Address(there.address, there.port))
        rendezvous, self._rendezvous = self._rendezvous, None
        assert self._snapshots
        self._snapshots.on_generation_opened(order.assignment)
        self._caches.on_workers_started()
        self._processes = GenerationProcesses(
            self._resources,
            order,
            rendezvous,
            self._snapshots.answer,
            self._caches,
            self._on_generation_event,
            on_crash=self._fail,
        )

    def _on_generation_event(self, event: events.Event) -> None:
        ends = events.ScriptFailed, events.WorkerExited, events.GenerationClosed
        if isinstance(event, ends) and (generation := self._core.generation):
            self._caches.on_workers_killed(self._loop.time() - generation.last_step_at)
        if isinstance(event, events.GenerationClosed):
            assert self._snapshots
            assert self._processes
            self._snapshots.on_generation_closed(self._processes.read_counters())
            self._rank_logs.on_generation_closed()
            if self._shared_port:
                self._shared_port.lead_to(None)
        self.handle(event)

    async def _hand_over(self, to_peer: bool) -> None:
        assert self._snapshots
        await self._snapshots.hand_over(to_peer)
        self.handle(events.HandedOver())

    async def _finish_on_disk(self, ending: Outcome | Error) -> None:
        if self._gate:
            await self._gate.disk.finish(ending, self.is_leaving)
        self.handle(events.FinishedOnDisk())

    def _tell_of_lost_snapshot(self, ending: Outcome | Error) -> None:
        has_finished = isinstance(ending, OutcomeUnknown) or ending.exit_code == EXIT_SUCCEEDED
        snapshots = None if has_finished or self._options.snapshot_dir else self._snapshots
        if snapshots and (step := snapshots.step_to_lose) is not None:
            self._console.say(
                f"warning: the snapshot of step {step} is only in memory, and ends with this "
                "launch. With --snapshot-dir DIR, the next one would resume from it.",
                is_jobs=True,
            )

    def _on_order(self, order: Order) -> None:
        launcher = self._options.launcher
        match order:
            case Welcome():
                self._console.log.fields["host"], self.run_id = order.host_id, order.run_id
                self._keep_snapshots_for(order)
                if launcher:
                    launcher.tell("joined", run_id=order.run_id)
            case Outcome(phase, code, message, is_hosts_only=False) if launcher:
                launcher.tell("outcome", phase=phase.value, code=code, text=message)
            case Halt() if self._snapshots:
                self._snapshots.on_halt()
            case ReadLog(profile=None):
                self._rank_logs.on_order(order)
            case ReadLog() if self._processes and self._processes.generation == order.generation:
                self._stream.send(self._processes.profiles.read(order))
            case Notice(message, is_report=True):
                self._console.report(message)
        self._checks.on_order(order)
        self._announcements.on_order(order)
        if self._gate:
            self._gate.on_order(order)
        else:
            self._obey(order)

    def _obey(self, order: Order) -> None:
        self.handle(events.OrderReceived(order))

    def _keep_snapshots_for(self, welcome: Welcome) -> None:
        if not self._snapshots or self._snapshots.run_id != welcome.run_id:
            if self._snapshots:
                self._tasks.start(self._snapshots.close())
            options = self._options
            port = Port(options.snapshot_address, options.snapshot_port, bool(options.tls))
            folder, say = options.snapshot_dir, self._console.say
            shares = options.join.spec.share_compile_cache
            self._caches = Caches(find_folders(options.environment) if shares else {})
            shared = self._caches if shares else None
            self._snapshots = HostSnapshots(welcome, port, self._stream.send, say, folder, shared)
            if disk := self._snapshots.disk:
                disk.on_unreadable = lambda why: self.handle(events.GenerationBroke(why))
                self._gate = StartGate(disk, self._obey, say)
                self._tasks.start(self._gate.open(partial(say, is_routine=True, is_jobs=True)))
        self._snapshots.on_welcome()

    def _token(self) -> str | None:
        """A token may appear between an attempt without one and that attempt's refusal."""
        token = self._find_token()
        self._has_lacked_token |= not token
        return token

    def _on_stream_error(self, error: Error) -> None:
        file = self._options.token_file
        if isinstance(error, Unauthenticated) and file and not file.exists():
            error = Unauthenticated(f"there is no token file {file}.\n{HOW_TO_SHARE}")
        if self._gate:
            self._gate.on_stream_failed()
        has_token = not self._has_lacked_token
        self.handle(events.StreamFailed(error, has_token, isinstance(error, NobodyListens)))

    def _set_timer(self) -> None:
        deadline = self._core.deadline
        if self._timer and self._timer.when() != deadline:
            self._timer.cancel()
            self._timer = None
        if not self._timer and deadline != NEVER:
            self._timer = self._loop.call_at(deadline, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.handle(events.Tick())

    def _fail(self, error: BaseException) -> None:
        """End the agent. After a crash of our own, that is better than a job that waits for us."""
        if not self._outcome.done():
            self._outcome.set_exception(error)

    def _report_crash(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Tell of a crash in work that the job can do without, such as taking stacks."""
        error = context.get("exception")
        details = "".join(traceback.format_exception(error)) if error else ""
        self._console.say(f"internal error: {context['message']}\n{details}".rstrip())


def _take_port(address: str, port: RendezvousPort, hosted: bool) -> socket.socket:
    try:
        if hosted:
            return listen_for_workers(address, port.number, port.is_public)
        return reserve_port(address, port.number)
    except OSError:
        if port.is_optional:
            return _take_port(address, RendezvousPort(), hosted)
        raise

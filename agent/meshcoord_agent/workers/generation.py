"""One generation's processes on this host, and the sockets and memory that connect us to them.

Nothing is decided here. It carries out the core's effects, and reports what happens as events.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from signal import Signals
from typing import Any

import psutil

from meshcoord_agent.compiled.caches import Caches
from meshcoord_agent.config.options import Options
from meshcoord_agent.core import effects, events
from meshcoord_agent.network.interfaces import ip_of_hostname
from meshcoord_agent.network.reachability import check_reachable
from meshcoord_agent.output.console import Console
from meshcoord_agent.output.log_files import LogFiles
from meshcoord_agent.processes import channel, messages, tcp_store
from meshcoord_agent.warm.standby_pool import Standbys
from meshcoord_agent.warm.template_process import KeeperProcess, TemplateProcess
from meshcoord_agent.workers.hook_server import HookServer
from meshcoord_agent.workers.last_output import LastOutput
from meshcoord_agent.workers.profiles import Profiles
from meshcoord_agent.workers.rank_logs import RankLogs
from meshcoord_agent.workers.rest import RestWatch
from meshcoord_agent.workers.server import SnapshotServer, WorkerServer
from meshcoord_agent.workers.signalling import Signaller, forward
from meshcoord_agent.workers.spawn_requests import SpawnRequests
from meshcoord_agent.workers.stacks import StackTaker
from meshcoord_agent.workers.step_counters import StepCounters
from meshcoord_common import kernel_limits
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol.errors import Error
from meshcoord_protocol.snapshots import Pinned, SnapshotRequest
from meshcoord_protocol.text import listed
from meshcoord_protocol.worker import Reply


@dataclass(frozen=True)
class HostResources:
    """What a generation uses that lasts longer than it does."""

    options: Options
    template: TemplateProcess
    # None if the workers start cold, or are unlikely to start again.
    standbys: Standbys | None
    console: Console
    logs: LogFiles
    rank_logs: RankLogs
    # Rendezvous addresses that we know we can dial.
    reachable: set[str] = field(default_factory=set)


class GenerationProcesses:
    _requests: SpawnRequests

    def __init__(
        self,
        host: HostResources,
        order: effects.OpenGeneration,
        rendezvous: socket.socket | None,
        snapshots: SnapshotServer,
        caches: Caches,
        emit: Callable[[events.Event], None],
        on_crash: Callable[[BaseException], None],
    ) -> None:
        """`rendezvous` is the socket at which the workers meet, if this is their first host."""
        self._host = host
        self._run_id, self._assignment = order.welcome.run_id, order.assignment
        self._rendezvous = rendezvous
        self._emit = emit
        self._counters = StepCounters(len(order.assignment.ranks))
        self._server = WorkerServer(emit, partial(self._serve, snapshots), caches.answer_worker)
        self._hooks = HookServer(len(order.assignment.ranks), self._on_news, self._counters.fd)
        self._stacks = StackTaker(
            order.assignment,
            emit,
            self._hooks,
            lambda: host.logs.for_stall(order.assignment.generation),
        )
        inventory, our_threads = host.options.inventory, self._stacks.monitors.threads
        self._rest = RestWatch(order.assignment, inventory, emit, host.console.say, our_threads)
        self._signaller = Signaller(
            self._hooks, self._counters, emit, self._signal_group, our_threads
        )
        self._last_output = LastOutput(emit, self._counters.last_stack)
        self._keeper: KeeperProcess | None = None
        self._log_files: dict[int, str] = {}
        self._is_closing: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tasks, self._optional_tasks = BackgroundTasks(on_crash), BackgroundTasks(log_crash)
        self.generation = order.assignment.generation
        self.profiles = Profiles(
            order.assignment.ranks, self._stacks.monitors, self._optional_tasks
        )
        self._tasks.start(self._run())
        self._optional_tasks.start(self._last_output.watch_oom_kills())
        self._optional_tasks.start(self._signaller.watch_saves())
        self._is_watching_rest = False
        if host.options.join.spec.hang_timeout_is_auto:
            self._watch_rest()

    def read_counters(self) -> list[events.StepCounter]:
        return self._counters.read()

    def perform(self, effect: effects.GenerationEffect) -> None:
        match effect:
            case effects.StartWorker(local_rank):
                try:
                    self._start_worker(local_rank)
                except (Error, OSError) as error:
                    self._emit(events.GenerationBroke(str(error)))
            case effects.SignalWorker():
                self._optional_tasks.start(self._signaller.signal(effect))
            case effects.KillScripts(local_rank):
                self._signaller.kill_scripts(local_rank)
            case effects.ForwardSignal(pids, signum):
                self._forward(signum, pids)
            case effects.Answer(number, reply):
                self._server.answer(number, reply)
            case effects.HoldSteps():
                self._counters.hold()
            case effects.ReleaseSteps(stop_at):
                self._counters.release(stop_at)
            case effects.CollectOutput():
                self._tasks.start(self._last_output.collect(effect))
            case effects.TakeStacks():
                self._optional_tasks.start(self._stacks.take(effect))
            case effects.CloseGeneration():
                self._is_closing.set_result(None)
                if self._keeper:
                    self._keeper.channel.shutdown(socket.SHUT_WR)
            case effects.WatchLeftovers():
                self._tell_keeper(messages.WatchLeftovers())
            case effects.DetachGeneration():
                self._is_closing.set_result(None)
                self._tell_keeper(messages.Detach())

    def release(self) -> None:
        """Stop for good, so that none of our events is taken for a later generation's."""
        self._tasks.cancel()
        self._optional_tasks.cancel()

    def _on_news(self, event: events.Event) -> None:
        if isinstance(event, events.ScriptReturned) and self._host.options.join.spec.hang_timeout:
            self._watch_rest()  # An exit is ended only if it does nothing.
        self._emit(event)

    def _watch_rest(self) -> None:
        if not self._is_watching_rest:
            self._is_watching_rest = True
            self._optional_tasks.start(self._rest.run())

    async def _serve(
        self, server: SnapshotServer, local_rank: int, request: SnapshotRequest
    ) -> tuple[Reply, int | None]:
        """A worker isn't at rest while we work for it."""
        is_work = not isinstance(request, Pinned)
        self._rest.requests[local_rank] += is_work
        try:
            return await server(local_rank, request)
        finally:
            self._rest.requests[local_rank] -= is_work

    async def _run(self) -> None:
        try:
            async with self._server.listening() as name, self._hooks.listening(name):
                ours = self._assignment
                named = (
                    await asyncio.to_thread(ip_of_hostname) if ours.address_is_doubtful else None
                )
                self._requests = SpawnRequests(
                    self._host.options, ours, self._run_id, name, named or ours.address
                )
                if keeper := await self._keeper_unless_closing():
                    await self._listen(keeper)
        except (Error, OSError) as error:
            self._emit(events.GenerationBroke(str(error)))
        finally:
            self._counters.close()
            if self._rendezvous:
                self._rendezvous.close()
        await self._is_closing
        self._emit(events.GenerationClosed())

    async def _keeper_unless_closing(self) -> KeeperProcess | None:
        getting = asyncio.create_task(self._get_keeper())
        either: list[asyncio.Future[Any]] = [getting, self._is_closing]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if getting.cancel():
            await asyncio.wait([getting])
            return None
        return getting.result()

    async def _get_keeper(self) -> KeeperProcess:
        host, there = self._host, self._assignment.master.host
        if there != self._assignment.address and there not in host.reachable:
            await check_reachable(self._assignment)
            host.reachable.add(there)
        ahead = await host.standbys.take_keeper(self._requests.settings) if host.standbys else None
        return ahead or await host.template.checked_keeper()

    async def _listen(self, keeper: KeeperProcess) -> None:
        """Pass on what the keeper says, until no process is left."""
        if self._is_closing.done():
            keeper.channel.shutdown(socket.SHUT_WR)
        self._keeper = keeper
        try:
            self._emit(events.KeeperReady())
            while (message := await channel.next_message(keeper.channel)) is not None:
                if isinstance(message, messages.CleanedUp):
                    return
                if isinstance(message, messages.Detached):
                    self._leave_running(keeper, message.pids)
                    return
                if isinstance(message, messages.WorkerStarted):
                    self._rest.pids[message.local_rank] = message.pid
                self._emit(_as_event(message, self._log_files))
        finally:
            self._keeper = None
            keeper.channel.close()
        self._emit(events.GenerationBroke("the keeper process died"))
        await self._host.template.sweep_after(keeper)

    def _start_worker(self, local_rank: int) -> None:
        host, requests, assignment = self._host, self._requests, self._assignment
        if local_rank == 0:
            self._before_first_worker()
        rank = assignment.ranks[local_rank]
        logs = host.logs.for_worker(
            requests.run_name, assignment.generation, rank, local_rank, host.console.say
        )
        with contextlib.closing(host.console.open_streams(logs.tees, rank)) as streams:
            self._last_output.follow(local_rank, streams, logs.error_file)
            host.rank_logs.keep(assignment.generation, rank, streams, logs.files)
            self._log_files[local_rank] = logs.files
            self._tell_keeper(requests.worker(local_rank, logs), *streams.fds)

    def _before_first_worker(self) -> None:
        if standbys := self._host.standbys:
            standbys.follow_workers(self._requests.settings)
        if self._rendezvous and self._assignment.rendezvous.hosted:
            self._tell_keeper(self._requests.store(), self._rendezvous.fileno())
            self._rendezvous.close()
            self._check_kernel_limits()

    def _check_kernel_limits(self) -> None:
        ranks, hosts = self._assignment.world_size, self._assignment.hosts
        connections = tcp_store.descriptors_for(ranks, len(self._assignment.mesh.axes))
        for warning in kernel_limits.too_low("the TCPStore", ranks, connections, hosts):
            self._host.console.say(f"warning: {warning}")

    def _tell_keeper(self, message: messages.Message, *fds: int) -> None:
        if self._keeper:
            channel.send(self._keeper.channel, message, fds)

    def _signal_group(self, leader: int, signum: int) -> None:
        if not self._is_closing.done():
            self._tell_keeper(messages.SignalGroup(leader, signum))

    def _leave_running(self, keeper: KeeperProcess, pids: Sequence[int]) -> None:
        self._host.template.spare(keeper)
        self._host.console.keep_streams_open()
        if names := _names_of(pids):
            self._host.console.say(f"the script has left running: {listed(names)}", is_routine=True)

    def _forward(self, signum: Signals, pids: Iterable[int]) -> None:
        reached = [pid for pid in pids if forward(signum, pid)]
        if not reached:
            self._host.console.say(f"got {signum.name}, and no worker has a handler for it")


def _names_of(pids: Iterable[int]) -> tuple[str, ...]:
    names = []
    for pid in pids:
        name = "a process"  # It has just exited, and may have left children.
        with contextlib.suppress(psutil.Error):
            name = psutil.Process(pid).name()
        names.append(f"{name} (pid {pid})")
    return tuple(names)


def _as_event(message: messages.Message, log_files: dict[int, str]) -> events.GenerationEvent:
    match message:
        case messages.WorkerStarted(local_rank, pid):
            return events.WorkerStarted(local_rank, pid, log_files[local_rank])
        case messages.WorkerExited(local_rank, status):
            return events.WorkerExited(local_rank, status)
        case messages.GroupsEmpty():
            return events.ProcessGroupsEmpty()
        case messages.Leftovers(pids):
            return events.Leftovers(_names_of(pids))
        case messages.StoreExited():
            return events.GenerationBroke("the TCPStore process died")
        case messages.ForkFailed(why):
            return events.GenerationBroke(f"fork failed: {why}")
    raise AssertionError(f"a keeper never sends {message!r}")

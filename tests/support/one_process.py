"""A job in one process, for quick tests of snapshots.

The client, both cores, and the agent's snapshots with their memory and sockets are all
real. Workers are threads, so they share the process's random generators.
"""

import asyncio
import contextlib
import socket
import threading
import traceback
from collections import defaultdict

from meshcoord._agent_link import AgentLink
from meshcoord._agreement.agreement import Agreement
from meshcoord._identity import find_identity
from meshcoord._snapshots.snapshots import Snapshots
from meshcoord_agent.core import effects, events
from meshcoord_agent.core.events import Raised
from meshcoord_agent.snapshots.host import HostSnapshots
from meshcoord_agent.snapshots.peers.host import Port
from meshcoord_agent.workers.server import WorkerServer
from meshcoord_coordinator.core.inputs import DrainRequested, RestartRequested
from meshcoord_hooks.errors import describe
from meshcoord_protocol.agent import Welcome
from meshcoord_protocol.errors import BarrierTimeout, Unavailable
from meshcoord_protocol.job import Host, Layout, Phase
from tests.simulation.clock import Clock
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.host import SimulatedHost
from tests.simulation.processes import SimulatedProcesses
from tests.support.harness import PATIENCE


class Crash(Exception):
    """A failure that the test means. Any other exception of a worker's fails the test."""


def run(script, hosts="a", devices=1, expected=(), **spec):
    """Run `script(worker)` on every rank until the job ends, and return the job.

    Workers may raise Crash, and the `expected` kinds of exception.
    """
    job = Job(script, hosts, devices, {"nnodes": len(hosts), "max_restarts": 20} | spec)
    job.expected = expected
    asyncio.run(job.run())
    for thread in job.threads:
        thread.join(PATIENCE)
        assert not thread.is_alive()
    if job.errors:
        raise job.errors[0]
    return job


def restored(made, train, hosts="a", devices=1, **spec):
    """Rank 0's state as it was kept, the new one into which it was restored, and the job."""
    states = {}

    def script(worker):
        state = states[worker.generation, worker.rank] = made()
        if not (kept := worker.restore(state)):
            assert not worker.generation, worker.job.said
            train(state)
            worker.snapshot(1, state)
            worker.crash()
        assert kept.state is state

    job = run(script, hosts, devices, **spec)
    return states[0, 0], states[1, 0], job


class Worker:
    """What a script gets. It has what a session would."""

    def __init__(self, job, processes, local_rank):
        self.job, self.host, self._processes = job, processes.host, processes
        link = _Link(processes, local_rank)
        identity = find_identity(link, is_init=False)
        self.rank, self.world_size = identity.rank, identity.world_size
        self.generation, self.coords = identity.generation, identity.mesh.coords(identity.rank)
        self._agreement = Agreement(link, self.rank, self.world_size, PATIENCE)
        self.snapshots = Snapshots(
            link, identity, self._agreement, identity.mesh, self.coords, self._warn
        )
        self.snapshot, self.restore = self.snapshots.take, self.snapshots.restore

    def barrier(self):
        self._agreement.barrier("barrier", None)

    def total(self, value):
        """The sum of every rank's value, in the order of the ranks."""
        self.job.shared[self.generation][self.rank] = value
        self.barrier()
        values = [each for _, each in sorted(self.job.shared[self.generation].items())]
        self.barrier()
        return sum(values[1:], values[0])

    def crash(self):
        """Once every rank is here."""
        self.barrier()
        raise Crash

    def restart(self, mesh):
        self._end(lambda: self.job.coordinator.apply(RestartRequested(Layout.parse(None, mesh))))

    def drain(self, name):
        self._end(lambda: self.job.coordinator.apply(DrainRequested(name)))

    def lose_host(self, name):
        """Once its latest snapshot has been copied."""
        [host] = [each for each in self.job.hosts if each.name == name]
        self._end(lambda: self.job.tasks.add(asyncio.create_task(host.snapshots.die_once_copied())))

    def _end(self, cause):
        self.barrier()
        if self.rank == 0:
            self.job.soon(cause)
        assert self._processes.is_over.wait(PATIENCE)
        raise Crash

    def _warn(self, message):
        if not self._processes.is_over.is_set():
            self.job.warnings.append(message)


class Job(SimulatedCluster):
    def __init__(self, script, hosts, devices, spec):
        self._arguments = hosts, devices, spec
        self.worker_script = script
        self.errors, self.threads, self.warnings = [], [], []
        self.shared, self.tasks = defaultdict(dict), set()

    @property
    def said(self):
        """All that agents and workers have told the user."""
        return "\n".join([*(line for host in self.hosts for line in host.said), *self.warnings])

    async def run(self):
        names, devices, spec = self._arguments
        self.loop = asyncio.get_running_loop()
        self.loop.set_exception_handler(lambda _, context: self.errors.append(context["exception"]))
        timeouts = {"hang_timeout": None, "restart_backoff": 0, "last_call": 0.01}
        super().__init__(records=False, clock=_RealClock(self.loop), **timeouts | spec)
        self.rules, self.coordinator.job.host_timeout = _NoRules(), 0.01
        for name in names:
            self.hosts.append(SimulatedHost(self, Host(name, name, devices, "127.0.0.1")))
        deadline = self.loop.time() + PATIENCE
        while not (self.record.outcome or self.errors):
            assert self.loop.time() < deadline, self.said
            await asyncio.sleep(0.002)
        for host in self.hosts:
            host.kill()
            if host.processes:
                host.processes.kill_all()
            await host.snapshots.close()
        await asyncio.gather(*self.tasks)

    @property
    def has_succeeded(self):
        return self.record.phase is Phase.SUCCEEDED

    def soon(self, action, *arguments):
        """From a worker's thread."""
        with contextlib.suppress(RuntimeError):  # The job has ended.
            self.loop.call_soon_threadsafe(self.clock.after, 0, action, *arguments)

    def new_snapshots(self, host):
        return _Snapshots(self, host)

    def new_processes(self, host, assignment):
        return _Threads(self, host, assignment)


class _RealClock(Clock):
    """What would take the simulation a while takes no time."""

    def __init__(self, loop):
        super().__init__()
        self._loop, self._zero = loop, loop.time()

    def duration(self, usual):
        return 0

    def at(self, moment, action, *arguments):
        super().at(moment, action, *arguments)
        self._loop.call_at(self._zero + moment, self._catch_up, moment)

    def _catch_up(self, moment):
        self.run(max(0, moment - self.now, self._loop.time() - self._zero - self.now) + 1e-9)


class _NoRules:
    def __getattr__(self, name):
        return lambda *_: None


class _Snapshots(HostSnapshots):
    def __init__(self, job, host):
        super().__init__(Welcome("run", host.name, 1), Port(), host.send, host.said.append)
        self._job, self._simulated = job, host

    def hand_over(self, done, to_peer):
        self._job.tasks.add(task := asyncio.create_task(super().hand_over(to_peer)))
        task.add_done_callback(lambda _: done())

    async def die_once_copied(self):
        def is_copied():
            latest, newest = self._core.protection.status(), self._store.ledger.begun()[-1]
            return latest and latest.copied_step == newest.id.snapshot.step

        assert await self._store.state.until(is_copied, PATIENCE)
        self._simulated.kill()
        await self.close()


class _Threads(SimulatedProcesses):
    def __init__(self, job, host, assignment):
        self.is_over, self._is_listening = threading.Event(), False
        self.connections = []
        super().__init__(job, host, assignment)
        self._server = WorkerServer(self.emit, host.snapshots.answer, None)
        self._closing = asyncio.Event()
        job.tasks.add(asyncio.create_task(self._serve()))

    def emit(self, event):
        if self._is_listening or not isinstance(event, events.KeeperReady):
            super().emit(event)

    def perform(self, effect):
        if isinstance(effect, effects.Answer):
            self._server.answer(effect.number, effect.reply)
        else:
            super().perform(effect)

    def kill_all(self):
        self.is_over.set()
        self._closing.set()
        super().kill_all()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _new_worker(self, local_rank, pid):
        return _Thread(self, local_rank)

    async def _serve(self):
        async with self._server.listening() as self.socket:
            self._is_listening = True
            self.emit(events.KeeperReady())
            await self._closing.wait()


class _Link(AgentLink):
    def __init__(self, processes, local_rank):
        super().__init__(processes.socket, local_rank)
        self._processes = processes

    def send(self, request, timeout=None):
        self._processes.connections.append(connection := super().send(request, timeout))
        if self._processes.is_closed:
            connection.shutdown(socket.SHUT_RDWR)
        return connection


class _Thread:
    counter, stderr = events.StepCounter(), b""

    def __init__(self, processes, local_rank):
        self.local_rank, self.is_alive = local_rank, True
        self._processes, self._job = processes, processes.cluster
        self._job.threads.append(threading.Thread(target=self._run))
        self._job.threads[-1].start()

    def on_signal(self, signum):
        self._processes.is_over.set()
        self._job.clock.after(0, self.exit, -signum)

    def on_killed(self):
        self._processes.is_over.set()

    def exit(self, status):
        if self.is_alive:
            self.is_alive = False
            self._processes.on_exit(self, status)

    def _run(self):
        try:
            worker = Worker(self._job, self._processes, self.local_rank)
            with contextlib.closing(worker.snapshots):
                self._job.worker_script(worker)
        except BaseException as error:
            # A thread can't be killed. It runs on until it misses its agent or the other ranks.
            is_victim = isinstance(error, Unavailable | BarrierTimeout)
            if not (is_victim or isinstance(error, (Crash, *self._job.expected))):
                self._job.errors.append(error)
            raised = Raised(**describe(error), is_uncaught=True)
            traceback.clear_frames(error.__traceback__)  # As its process would end its loaders.
            self._job.soon(self._fail, raised)
        else:
            self._job.soon(self.exit, 0)

    def _fail(self, raised):
        if self.is_alive:
            self._processes.emit(events.ScriptFailed(self.local_rank, raised))
            self.exit(1)

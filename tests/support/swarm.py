"""Simulated agents. Each is the real link on its own connection, and says what a real one would."""

import asyncio
from collections import Counter
from dataclasses import replace

from meshcoord_agent.connection.leader_lookup import Coordinators
from meshcoord_agent.connection.stream import CoordinatorStream
from meshcoord_agent.core.status_updates import NO_STATUS
from meshcoord_common.condition import Condition
from meshcoord_protocol import agent as wire
from meshcoord_protocol.address import Address
from meshcoord_protocol.agent import HostStatus, Stage
from meshcoord_protocol.failure import Exits, Failure, FailureKind
from meshcoord_protocol.job import (
    Accelerator,
    DeviceKind,
    GroupReport,
    Host,
    JobSpec,
    Progress,
    Rendezvous,
    Report,
    Runtime,
    Trait,
    Worker,
)
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.snapshots import (
    Copying,
    Endpoint,
    HeldPart,
    Holdings,
    PartId,
    SnapshotId,
    SnapshotStatus,
)
from meshcoord_protocol.stalls import Workload, Workloads

DEVICES, PATIENCE, TOKEN = 8, 300, "token"
TRAITS = tuple(Trait(name, "#0123456789ab") for name in ("Python", "the script", "torch", "NCCL"))
WORKERS = tuple(Worker(local_rank, 1000 + local_rank) for local_rank in range(DEVICES))


class Swarm:
    def __init__(self, address, size, numbers=None, job="job"):
        """`numbers` are the hosts to play, if not all of the job's."""
        self.spec = JobSpec(
            size,
            Mesh.parse("dp=-1,tp=8"),
            max_restarts=9,
            restart_backoff=0,
            device=DeviceKind.CUDA,
        )
        self.job, self.coordinators = job, Coordinators([Address.parse(address)], lambda: TOKEN)
        self.hosts = [SimulatedHost(self, n) for n in (range(size) if numbers is None else numbers)]
        self.counts, self._state, self._links = Counter(), Condition(), []

    async def join(self):
        for host in self.hosts:
            self._links.append(asyncio.create_task(host.link.run()))
            await asyncio.sleep(0)

    async def leave(self):
        for link in self._links:
            link.cancel()
        await asyncio.wait(self._links)

    def count(self, what):
        self.counts[what] += 1
        if self.counts[what] == len(self.hosts):
            self._state.changed()

    async def all_have(self, what):
        if not await self._state.until(lambda: self.counts[what] >= len(self.hosts), PATIENCE):
            raise TimeoutError(f"gave up waiting for {what}: {self.counts}")


class SimulatedHost:
    def __init__(self, swarm, number):
        name, place = f"node{number:04}", f"zone{number // 1024}/rack{number // 16}"
        gpus = tuple(
            Accelerator(index, f"GPU-{swarm.job}-{number:032}{index}", f"0000:{index}a:00.0", 0)
            for index in range(DEVICES)
        )
        host = Host(name, name, DEVICES, topology=place, accelerators=gpus, traits=TRAITS)
        join = wire.Join(swarm.job, swarm.spec, host)
        self.link = CoordinatorStream(swarm.coordinators, join, self.on_order, self.on_error)
        # Whether its workers ignore an order to halt.
        self.is_deaf = False
        self.status, self.assignment, self._swarm = NO_STATUS, None, swarm
        self._step, self._endpoint = 0, None

    def come_through_init(self):
        mesh, workers = self.assignment.mesh, []
        for worker, rank in zip(WORKERS, self.assignment.ranks, strict=True):
            seconds = 1 + rank / mesh.size
            sizes = {"world": mesh.size, **dict(zip(mesh.names, mesh.shape, strict=True))}
            groups = tuple(GroupReport(*group, True, True, seconds / 4) for group in sizes.items())
            report = Report(Runtime.TORCH, "nccl", seconds, groups, mesh, (rank,))
            workers.append(replace(worker, report=report))
        self._say(replace(self.status, workers=tuple(workers), initialized=True))

    def reach_barrier(self, ended, payload=b""):
        arrival = wire.Arrival("barrier", tuple(self.assignment.ranks), payload=payload)
        self.link.send(wire.BarrierStatus(self.status.generation, ended, ended, (arrival,)))

    def tell_workloads(self, random):
        """Figures so noisy that no two ranks' can be folded."""
        owns = {rank: random.uniform(0.45, 0.5) for rank in self.assignment.ranks}
        workloads = tuple(Workload((rank,), 0.6, own, own, waits=3) for rank, own in owns.items())
        self.link.send(Workloads(self.status.generation, workloads))

    def tell_step(self, step):
        self.link.send(Progress(self.status.generation, step, 1.0))

    def tell_snapshots(self, step):
        """It holds its own last four, and two of another host's."""
        self._step, ours = step, self.assignment
        other = (ours.host_rank + ours.hosts // 2) % ours.hosts
        parts = tuple(
            HeldPart(PartId(SnapshotId(0, 0, number, number), host_rank, ours.hosts), 2**36)
            for host_rank, kept in ((ours.host_rank, 4), (other, 2))
            for number in range(step, step - kept, -1)
        )
        latest = SnapshotStatus(step, 2**36, 1, step)
        self.link.send(Holdings(ours.generation, self._endpoint, parts, latest, is_taking=True))

    def fail(self, detail="code 1"):
        rank, trace = self.assignment.ranks[0], ("x" * 80,) * 20
        failure = Failure(
            self.status.generation, FailureKind.EXIT, "", rank, detail, 1, False, trace
        )
        self._say(replace(self.status, failure=failure, exits=Exits(failed=(rank,))))

    def on_order(self, order):
        self._swarm.counts["orders"] += 1
        match order:
            case wire.Welcome() if self.status != NO_STATUS:
                self.link.send(self.status)
            case wire.Prepare(generation, address):
                self._say(HostStatus(generation, Stage.IDLE, Rendezvous(address, 1, True)))
            case wire.Start(given) if given != self.assignment:
                self.assignment = given
                self._say(HostStatus(given.generation, Stage.RUNNING, workers=WORKERS))
                self._swarm.count(f"generation {given.generation}")
            case wire.Halt() if not self.is_deaf:
                if self._step:
                    self.tell_snapshots(self._step + 1)
                self._say(replace(self.status, stage=Stage.HALTED))
            case Copying(address=address) if not self._endpoint:
                self._endpoint = Endpoint(address, 1, b"s" * 32)
                self.tell_snapshots(self._step)
            case Copying(peers=peers) if peers:
                self._swarm.count("peers")
            case wire.BarrierResult(_, ended):
                self._swarm.count(f"barrier {ended}")

    def on_error(self, error):
        self._swarm.counts["broken streams"] += 1

    def _say(self, status):
        self.status = status
        self.link.send(status)

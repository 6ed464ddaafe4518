"""What a large job costs the coordinator. Each host is a real link on a connection of its own.

python -m benchmarks.scale [--hosts 4096] [--store sqlite|etcd] [--runs 5]
"""

import argparse
import asyncio
import contextlib
import resource
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import psutil

from meshcoord_agent.finder import Coordinators
from meshcoord_agent.link import Link
from meshcoord_protocol import agent as wire
from meshcoord_protocol.address import Address
from meshcoord_protocol.agent import HostStatus, Stage
from meshcoord_protocol.failure import Failure, FailureKind
from meshcoord_protocol.job import Host, JobSpec, Rendezvous, Trait, Worker
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.watched import Watched
from tests.etcd import Etcd
from tests.harness import Lab

DEVICES, IDLE_SECONDS, PATIENCE = 8, 10, 300
TRAITS = tuple(Trait(name, "#0123456789ab") for name in ("Python", "the script", "torch", "NCCL"))
WORKERS = tuple(Worker(local_rank, 1000 + local_rank) for local_rank in range(DEVICES))


class Swarm:
    def __init__(self, size):
        self.size, self.counts, self.state = size, Counter(), Watched()

    def count(self, what):
        self.counts[what] += 1
        if self.counts[what] == self.size:
            self.state.changed()

    async def all_have(self, what):
        if not await self.state.until(lambda: self.counts[what] >= self.size, PATIENCE):
            raise SystemExit(f"gave up waiting for {what}: {self.counts}")


class SimulatedHost:
    def __init__(self, swarm, coordinators, number):
        spec = JobSpec(swarm.size, Mesh.parse("dp=-1,tp=8"), max_restarts=1)
        place = f"zone{number // 1024}/rack{number // 16}"
        host = Host(f"node{number}", f"agent{number}", DEVICES, topology=place, traits=TRAITS)
        self.link = Link(coordinators, wire.Join("job", spec, host), self)
        self.status, self.assignment, self._swarm = HostStatus(0, Stage.IDLE), None, swarm

    def say(self, *fields, **more):
        self.status = HostStatus(*fields, **more)
        self.link.send(self.status)

    def on_order(self, order):
        match order:
            case wire.Welcome():
                self.link.send(self.status)
            case wire.Prepare(generation, address):
                self.say(generation, Stage.IDLE, Rendezvous(address, 1, True))
            case wire.Start(given) if given != self.assignment:
                self.assignment = given
                self.say(given.generation, Stage.RUNNING, workers=WORKERS)
                self._swarm.count(f"generation {given.generation}")
            case wire.Halt(generation):
                self.say(generation, Stage.HALTED, workers=WORKERS, failure=self.status.failure)
            case wire.BarrierResult():
                self._swarm.count("barrier")

    def on_trouble(self, error):
        self._swarm.counts["broken streams"] += 1


async def measure(address, coordinator, size):
    swarm, figures = Swarm(size), {}

    @contextlib.asynccontextmanager
    async def cpu_seconds(name):
        before = sum(coordinator.cpu_times()[:2])
        yield
        figures[f"{name}, CPU s"] = sum(coordinator.cpu_times()[:2]) - before
        # It is still hearing the hosts' answers, which must not count towards the next figure.
        for _ in range(30):
            coordinator.cpu_percent()
            await asyncio.sleep(1)
            if coordinator.cpu_percent() < 40:
                break

    hosts = [SimulatedHost(swarm, Coordinators([address], lambda: "token"), n) for n in range(size)]
    links = []
    async with cpu_seconds("first join to last assignment"):
        for host in hosts:
            links.append(asyncio.create_task(host.link.run()))
            await asyncio.sleep(0)
        await swarm.all_have("generation 0")

    coordinator.cpu_percent()
    await asyncio.sleep(IDLE_SECONDS)
    figures["idle, % of a core"] = coordinator.cpu_percent()
    figures["idle, MB"] = coordinator.memory_info().rss / 1e6

    async with cpu_seconds("one barrier"):
        for host in hosts:
            arrival = wire.Arrival("barrier", tuple(host.assignment.ranks))
            host.link.send(wire.BarrierStatus(0, 0, 0, (arrival,)))
        await swarm.all_have("barrier")

    async with cpu_seconds("a failure to the last new assignment"):
        last = hosts[-1]
        trace = ("x" * 80,) * 20
        failure = Failure(
            0, FailureKind.EXIT, "", last.assignment.ranks[0], "code 1", 1, False, trace
        )
        last.say(0, Stage.RUNNING, workers=WORKERS, failure=failure)
        await swarm.all_have("generation 1")

    figures["broken streams"] = swarm.counts["broken streams"]
    for link in links:
        link.cancel()
    await asyncio.wait(links)
    return figures


def trial(size, store):
    with tempfile.TemporaryDirectory() as tmp, contextlib.closing(Lab(Path(tmp))) as lab:
        flags = ("--store", Etcd(lab).url()) if store == "etcd" else ()
        coordinator = psutil.Process(lab.serve(*flags, env={"MESHCOORD_TOKEN": "token"}).pid)
        return asyncio.run(measure(Address.parse(lab.address), coordinator, size))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=4096)
    parser.add_argument("--store", choices=["sqlite", "etcd"], default="sqlite")
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    runs = [trial(given.hosts, given.store) for _ in range(given.runs)]
    print(f"{given.hosts} hosts x {DEVICES} devices on {given.store}: median of {given.runs} runs")
    for name in runs[0]:
        values = [run[name] for run in runs]
        print(f"  {name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()

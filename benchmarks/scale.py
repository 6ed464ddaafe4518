"""What a large job costs the coordinator, beside a bare gRPC server. It needs etcd on the path."""

import asyncio
import contextlib
import gc
import itertools
import multiprocessing
import os
import resource
import time
from functools import partial
from random import Random

import psutil

from benchmarks.figures import measure
from meshcoord_agent.core.progress.workloads import MESSAGES_A_SECOND
from meshcoord_agent.snapshots.host import REPORTS_A_SECOND
from tests.support.etcd import Etcd
from tests.support.harness import ROOT, scratch_lab
from tests.support.swarm import TOKEN, Swarm

HOSTS = int(os.environ.get("HOSTS", 16384))
IDLE_SECONDS = 10
VARIABLES = {"MESHCOORD_TOKEN": TOKEN}


class Meter:
    def __init__(self, server, swarm):
        self.figures, self._server, self._swarm = {}, server, swarm

    async def calm(self):
        """It may still be hearing answers, which must not count towards the next figure."""
        for _ in range(200):
            self._server.cpu_percent()
            await asyncio.sleep(0.5)
            if self._server.cpu_percent() < 35:
                return

    @contextlib.asynccontextmanager
    async def cpu_seconds(self, name):
        before, orders = self._spent(), self._swarm.counts["orders"]
        yield
        in_all, main = (now - then for now, then in zip(self._spent(), before, strict=True))
        self.figures |= {f"{name}, CPU s": in_all, f"{name}, of those in its main thread": main}
        await self.calm()
        self.figures[f"{name}, orders a host"] = (self._swarm.counts["orders"] - orders) / HOSTS

    async def share_of_a_core(self, name):
        self._server.cpu_percent()
        await asyncio.sleep(IDLE_SECONDS)
        self.figures[f"{name}, % of a core"] = self._server.cpu_percent()
        self.figures[f"{name}, MB"] = self._server.memory_info().rss / 1e6

    def _spent(self):
        """CPU seconds: of the process, and of its main thread. gRPC's own threads do the pings."""
        [main] = (each for each in self._server.threads() if each.id == self._server.pid)
        return sum(self._server.cpu_times()[:2]), main.user_time + main.system_time


async def train(swarm):
    """Send the most that agents allow themselves, which they reach if no figure holds still."""
    random, began = Random(0), time.monotonic()
    timed, holding = itertools.cycle(swarm.hosts), itertools.cycle(swarm.hosts)
    for tenths in itertools.count(1):
        step = 10 + tenths // 10
        if tenths % 10 == 0:
            swarm.hosts[0].tell_step(step)
        for host in itertools.islice(timed, MESSAGES_A_SECOND // 10):
            host.tell_workloads(random)
        for host in itertools.islice(holding, REPORTS_A_SECOND // 10):
            host.tell_snapshots(step)
        await asyncio.sleep(began + tenths / 10 - time.monotonic())


async def go_through_a_job(lab, server, has_status):
    swarm = Swarm(lab.address, HOSTS)
    meter = Meter(psutil.Process(server.pid), swarm)
    async with meter.cpu_seconds("first join to last assignment"):
        await swarm.join()
        await swarm.all_have("generation 0")
    async with meter.cpu_seconds("hearing every worker's report"):
        for host in swarm.hosts:
            host.come_through_init()
        await meter.calm()
    await meter.share_of_a_core("idle")

    for host in swarm.hosts:
        host.tell_snapshots(10)
        host.tell_workloads(Random(host.assignment.host_rank))
    await swarm.all_have("peers")
    await meter.calm()
    training = asyncio.create_task(train(swarm))
    await meter.share_of_a_core("training")
    for ended, (call, payload) in enumerate({"barrier()": b"", "agree()": b"f" * 64}.items()):
        async with meter.cpu_seconds(f"one {call}"):
            for host in swarm.hosts:
                host.reach_barrier(ended, payload)
            await swarm.all_have(f"barrier {ended + 1}")
    if has_status:
        async with meter.cpu_seconds("one round of status --watch"):
            await asyncio.to_thread(lab.ask("status", "job", env=VARIABLES).exits, 0)
    training.cancel()
    async with meter.cpu_seconds("a failure to the last new assignment"):
        swarm.hosts[-1].fail()
        await swarm.all_have("generation 1")
    broken = swarm.counts["broken streams"]
    await swarm.leave()
    return meter.figures | {"broken streams": broken}


def trial(kind):
    with scratch_lab() as lab:
        if kind == "bare gRPC":
            server = lab.python(
                ROOT / "benchmarks/bare_server.py", lab.address, HOSTS, env=VARIABLES
            )
            server.wait_for("listening")
        else:
            flags = ("--store", Etcd(lab).url()) if kind == "etcd" else ()
            server = lab.serve(*flags, env=VARIABLES)
        return asyncio.run(go_through_a_job(lab, server, has_status=kind != "bare gRPC"))


def in_a_new_process(function, *arguments):
    """gRPC outlives an event loop badly. With the collector on, the swarm could look frozen."""
    with multiprocessing.get_context("spawn").Pool(1, gc.disable) as pool:
        return pool.apply(function, arguments)


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    kinds = ("bare gRPC", "SQLite", "etcd")
    trials = {kind: partial(in_a_new_process, trial, kind) for kind in kinds}
    measure("scale", f"The cost of {HOSTS:,} simulated hosts of 8 GPUs", trials)

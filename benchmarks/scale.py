"""What a large job costs the coordinator. It needs etcd on the path."""

import asyncio
import contextlib
import gc
import multiprocessing
import resource
from functools import partial
from random import Random

import psutil

from benchmarks.figures import measure
from meshcoord_agent.core.progress.workloads import MESSAGES_A_SECOND
from tests.support.etcd import Etcd
from tests.support.harness import ROOT, scratch_lab
from tests.support.swarm import TOKEN, Swarm

IDLE_SECONDS = 10
VARIABLES = {"MESHCOORD_TOKEN": TOKEN}


async def go_through_a_job(lab, coordinator, size, is_whole):
    swarm, figures = Swarm(lab.address, size), {}

    def spent():
        return sum(coordinator.cpu_times()[:2])

    async def calm():
        """It may still be hearing answers, which must not count towards the next figure."""
        for _ in range(100):
            coordinator.cpu_percent()
            await asyncio.sleep(0.5)
            if coordinator.cpu_percent() < 25:
                return

    @contextlib.asynccontextmanager
    async def cpu_seconds(name):
        before = spent()
        yield
        figures[f"{name}, CPU s"] = spent() - before
        await calm()
        if "assignment" in name:
            figures[f"{name}, and hearing the answers, CPU s"] = spent() - before

    async with cpu_seconds("first join to last assignment"):
        await swarm.join()
        await swarm.all_have("generation 0")
    if is_whole:
        async with cpu_seconds("hearing every worker's report"):
            for host in swarm.hosts:
                host.come_through_init()
            await calm()

        coordinator.cpu_percent()
        await asyncio.sleep(IDLE_SECONDS)
        figures["idle, % of a core"] = coordinator.cpu_percent()
        figures["idle, MB"] = coordinator.memory_info().rss / 1e6

        # The most that agents allow themselves, which they reach only if no figure holds still.
        random = Random(0)
        for host in swarm.hosts:
            host.tell_workloads(random)
        await calm()
        coordinator.cpu_percent()
        for host in swarm.hosts[: MESSAGES_A_SECOND * 2 * IDLE_SECONDS]:
            host.tell_workloads(random)
            await asyncio.sleep(1 / MESSAGES_A_SECOND)
        figures["stepping, % of a core"] = coordinator.cpu_percent()

        for ended, (call, payload) in enumerate({"barrier()": b"", "agree()": b"f" * 64}.items()):
            async with cpu_seconds(f"one {call}"):
                for host in swarm.hosts:
                    host.reach_barrier(ended, payload)
                await swarm.all_have(f"barrier {ended + 1}")

        async with cpu_seconds("one round of status --watch"):
            asking = lab.ask("status", "job", env=VARIABLES)
            await asyncio.to_thread(asking.exits, 0)

        async with cpu_seconds("a failure to the last new assignment"):
            swarm.hosts[-1].fail()
            await swarm.all_have("generation 1")
    figures["broken streams"] = swarm.counts["broken streams"]
    await swarm.leave()
    return figures


def trial(size, store, is_whole=True):
    with scratch_lab() as lab:
        flags = ("--store", Etcd(lab).url()) if store == "etcd" else ()
        coordinator = psutil.Process(lab.serve(*flags, env=VARIABLES).pid)
        return asyncio.run(go_through_a_job(lab, coordinator, size, is_whole))


def bare_trial(size):
    with scratch_lab() as lab:
        server = lab.python(ROOT / "benchmarks/bare_server.py", lab.address, size)
        server.wait_for("listening")
        return asyncio.run(go_through_a_job(lab, psutil.Process(server.pid), size, False))


def in_a_new_process(function, *arguments):
    """gRPC outlives an event loop badly. With the collector on, the swarm could look frozen."""
    with multiprocessing.get_context("spawn").Pool(1, gc.disable) as pool:
        return pool.apply(function, arguments)


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    trials = {
        f"{size} hosts, {store}": partial(in_a_new_process, trial, size, store, size > 400)
        for store in ("sqlite", "etcd")
        for size in (400, 4096)
    }
    trials["4096 hosts, bare gRPC"] = partial(in_a_new_process, bare_trial, 4096)
    measure("scale", "The coordinator's cost for simulated hosts of 8 GPUs", trials)

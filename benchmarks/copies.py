"""Copies of snapshots between network namespaces, on links that are shaped. It needs root."""

import contextlib
import os
import random
import re
import signal
import time
from functools import partial
from pathlib import Path

from benchmarks.figures import measure
from tests.support import harness
from tests.support.harness import scratch_lab
from tests.support.network import Network

WORKER, MIB = Path(__file__).parent / "workers/copies.py", 2**20


@contextlib.contextmanager
def job(mode, size, arrays=8, *flags, hosts=2, shape=lambda machine: None):
    """The coordinator is reached by eth0. Copies, and Gloo, go by eth1."""
    with contextlib.closing(Network()) as network, scratch_lab(sweep=True) as lab:
        machines = [network.machine(switches=(0, 1)) for _ in range(hosts)]
        lab.address = machines[0].at(29400)
        lab.serve("--host-timeout", 30 if hosts == 2 else 2, inside=machines[0])
        lab.environment |= {"GLOO_SOCKET_IFNAME": "eth1", "SECOND_HOST": machines[1].addresses[1]}
        lab.write("train.py", WORKER.read_text())
        line = ("--snapshot-addr", "eth1", "--spares", hosts - 2, *flags, "train.py", mode, size)
        for machine in machines:
            shape(machine)
        pairs = zip("abc", machines, strict=False)
        yield lab, [lab.agent(name, *line, arrays, inside=machine) for name, machine in pairs]


def memory_of(agent):
    files = Path(f"/proc/{agent.pid}/fd").iterdir()
    buffers = (each for each in files if each.exists() and "memfd:meshrun" in os.readlink(each))
    return sum(each.stat().st_blocks * 512 for each in buffers)


def limited_flows():
    size = 256 * MIB
    with job("copies", size, shape=lambda m: m.limit_flows("100mbit", "eth1")) as (lab, agents):
        lab.cue("measured"), (lab.folder / "one flow").touch()
        copying, bare = agents[1].exits(0).facts
    return {"a copy's rate over one flow's": size / copying["copying"] / bare["flow"]}


def at_scale(ranks, size, arrays):
    with job("copies", size, arrays, "--nproc-per-node", ranks) as (lab, agents):
        told = agents[0].wait_for_facts(ranks)
        memory = memory_of(agents[0])
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{agents[0].pid}/status").read_text())
        lab.cue("measured")
        agents[0].exits(0)
    return {
        "snapshot(), s": max(each["taking"] for each in told),
        "its copy, s": min(each["copying"] for each in told),
        "the agent's buffers, MiB": memory / MIB,
        "the agent's own peak, MiB": int(peak[1]) / 1024,
    }


def shared_link():
    figures = {}
    for copies in (0, 1):
        flags, shape = ("--snapshot-copies", copies), lambda m: m.limit_link("400mbit", "eth1")
        with job("shared link", 128 * MIB, 8, *flags, shape=shape) as (_, agents):
            [figures[copies]] = agents[0].exits(0).facts
    return {
        "a step alone, s": figures[0]["step"],
        "a step beside copies, over that": figures[1]["step"] / figures[0]["step"],
        "the link's use alone, %": 100 * figures[0]["rate"] / 50e6,
        "the link's use with copies, %": 100 * figures[1]["rate"] / 50e6,
    }


def lost_host():
    """A copy takes about ten steps, and the host is lost after two to four copies' time."""
    shape = lambda machine: machine.limit_link("200mbit", "eth1")  # noqa: E731
    with job("lost host", 60 * MIB, hosts=3, shape=shape) as (_, agents):
        agents[0].wait_for(f"step {random.randrange(20, 40)}\n")
        time.sleep(random.uniform(0, 0.25))
        memory = memory_of(agents[0])
        agents[1].signal_all(signal.SIGKILL)
        [told] = agents[0].exits(0).facts
        reached = max(map(int, re.findall(r"step (\d+)", agents[0].out)))
    return {"steps lost": reached - told["restored"], "memory, in states": memory / 60 / MIB}


if __name__ == "__main__":
    harness.PATIENCE = 600
    trials = {"limited flows": limited_flows, "shared link": shared_link, "lost host": lost_host}
    for size in (128, 1280):
        trials[f"{size} MiB"] = partial(at_scale, 1, size * MIB, 64)
    for arrays in (6_000, 60_000):
        trials[f"8 x {arrays} arrays"] = partial(at_scale, 8, 64 * arrays, arrays)
    measure("copies", __doc__, trials)

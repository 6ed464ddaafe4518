"""An unmodified torch script: its launch, its memory, and its recovery from two faults."""

import os
import signal
import time
from functools import partial

import psutil

from benchmarks.figures import measure
from benchmarks.launchers import DEVICES, HERE, HOSTS, Log, floor, meshrun, torchrun
from tests.support.harness import kill_all, scratch_lab

# Enough for a spare to import torch and join, under either launcher.
SPARE_SECONDS = 8


def trial(launcher):
    with scratch_lab(sweep=True) as lab:
        start, log, hosts = launcher(lab), Log(lab, HOSTS * DEVICES), []

        def add_hosts(count):
            for _ in range(count):
                hosts.append(start(len(hosts), HERE / "workers/plain_torch.py", log.path))

        figures = {"launch, s": log.seconds_for(partial(add_hosts, HOSTS))}
        figures["PSS, MB"] = sum(each.memory_full_info().pss for each in lab.living()) / 1e6

        def kill_a_worker():
            os.kill(log.pids[HOSTS * DEVICES - 1], signal.SIGKILL)
            for host in hosts if launcher is floor else ():
                host.signal(signal.SIGUSR1)

        figures["worker killed, s"] = log.seconds_for(kill_a_worker)
        if launcher is floor or HOSTS == 1:
            return figures

        add_hosts(1)
        time.sleep(SPARE_SECONDS)
        agent = psutil.Process(hosts[1].pid)
        everything = [agent, *agent.children(recursive=True)]
        figures["host killed, s"] = log.seconds_for(partial(kill_all, everything))
        return figures


if __name__ == "__main__":
    trials = {each.__name__: partial(trial, each) for each in (torchrun, meshrun, floor)}
    measure("launch", f"To the first collective, on {HOSTS} hosts x {DEVICES} workers", trials)

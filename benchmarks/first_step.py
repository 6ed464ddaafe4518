"""The demo's transformer, with no flags: the time until its first optimizer step is over."""

import time
from functools import partial

import psutil

from benchmarks.figures import measure
from benchmarks.launchers import DEVICES, HOSTS, meshrun, torchrun
from tests.support.harness import QUOTED, ROOT, scratch_lab, wait_until

COMMAND = (ROOT / "examples/transformer.py", "--steps=10000", "--log-every=1")


def trial(launcher):
    with scratch_lab(sweep=True) as lab:
        start = launcher(lab)

        def seconds_until(step, times):
            # Rank 0 prints a step after an all-reduce that follows it on every rank.
            def seen():
                return sum(QUOTED.sub("", h.out).count(f"step {step:3} ") for h in hosts) >= times

            wait_until(seen, f"step {step}", lambda: "\n".join(map(str, hosts)))
            return time.monotonic() - began

        began = time.monotonic()
        hosts = [start(number, *COMMAND) for number in range(HOSTS)]
        figures = {"launch, s": seconds_until(1, times=1)}
        seconds_until(3, times=1)

        below = psutil.Process(hosts[-1].pid).children(recursive=True)
        victim = next(each for each in reversed(below) if str(COMMAND[0]) in each.cmdline())
        began = time.monotonic()
        victim.kill()
        return figures | {"worker killed, s": seconds_until(1, times=2)}


if __name__ == "__main__":
    trials = {each.__name__: partial(trial, each) for each in (torchrun, meshrun)}
    title = f"To the demo's first optimizer step, on {HOSTS} hosts x {DEVICES} workers"
    measure("first_step", title, trials)

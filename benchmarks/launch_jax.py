"""An unmodified JAX script. JAX has no launcher, so the peer is our own cold start."""

import os
import signal
from functools import partial

from benchmarks.figures import measure
from benchmarks.launchers import DEVICES, HERE, HOSTS, Log, meshrun
from tests.support.harness import scratch_lab


def trial(*flags):
    with scratch_lab() as lab:
        start, log = meshrun(lab, "--mode=spmd", *flags), Log(lab, HOSTS)
        command = HERE / "workers/plain_jax.py", log.path
        figures = {"launch, s": log.seconds_for(lambda: [start(n, *command) for n in range(HOSTS)])}
        for fault, signum in (("killed", signal.SIGKILL), ("raises", signal.SIGUSR1)):
            strike = partial(os.kill, log.pids[HOSTS - 1], signum)
            figures[f"worker {fault}, s"] = log.seconds_for(strike)
        return figures


if __name__ == "__main__":
    trials = {"--no-warm": partial(trial, "--no-warm"), "meshrun": trial}
    measure("jax", f"To JAX's first collective, on {HOSTS} hosts x {DEVICES} devices", trials)

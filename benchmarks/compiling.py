"""A first step's seconds: cold, after a restart, and on a spare. It needs root."""

import os
import signal
import time
from functools import partial
from pathlib import Path

from benchmarks.figures import measure
from tests.support import harness
from tests.support.harness import BIN, scratch_lab, wait_until

WORKER, TRAINING_SECONDS = Path(__file__).parent / "workers/compiled.py", 15
# Each host has a temporary folder of its own, at the same path.
OWN_FOLDER = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$TMPDIR" && exec "$@"', "sh")


def trial(runtime):
    with scratch_lab(sweep=True) as lab:
        lab.serve()
        (temporary := lab.folder / "temporary").mkdir()
        lab.environment["TMPDIR"] = str(temporary)
        lab.environment.pop("TORCHINDUCTOR_CACHE_DIR", None)
        script = lab.write("train.py", WORKER.read_text())
        job = ("--coordinator", lab.address, "--job", "job", "--spares", 1, "--max-restarts", 3)
        line = (*job, "--share-compile-cache", "--runtime", runtime, script, runtime)
        a, b = (lab.start(*OWN_FOLDER, BIN / "meshrun", "--host-id", h, *line) for h in "ab")

        def told(agent, count):
            wait_until(lambda: len(agent.facts) == count, "a first step", agent.__str__)
            time.sleep(TRAINING_SECONDS * (agent is a))
            return agent.facts[-1]

        os.kill((cold := told(a, 1))["pid"], signal.SIGKILL)
        again = told(a, 2)["seconds"]
        a.signal_all(signal.SIGKILL)
        spare = told(b, 1)["seconds"]
    return {
        "cold, s": cold["seconds"],
        "the same host again, s": again,
        "a spare, s": spare,
        "a spare, over the same host": spare / again,
    }


if __name__ == "__main__":
    harness.PATIENCE = 300
    measure("compiling", __doc__, {name: partial(trial, name) for name in ("torch", "jax")})

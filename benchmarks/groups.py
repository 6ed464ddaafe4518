"""Our three ways to make a mesh's groups, beside torch's own `init_device_mesh`."""

import re
from functools import partial

from benchmarks.figures import measure
from benchmarks.launchers import HERE
from tests.support.harness import scratch_lab

WORKERS = 16


def trial(way):
    with scratch_lab() as lab:
        agent = lab.meshrun("--nproc-per-node", WORKERS, HERE / "workers/groups.py", way).exits(0)
        rows = [map(float, row) for row in re.findall(r"times (\S+) (\S+) (\S+)", agent.out)]
        began, made, used = zip(*rows, strict=True)
        return {"made, s": max(made) - min(began), "each used once, s": max(used) - min(began)}


if __name__ == "__main__":
    trials = {way: partial(trial, way) for way in ("init_device_mesh", "split", "eager", "lazy")}
    measure("groups", f"The world and mesh dp=2,cp=2,tp=4, on {WORKERS} workers", trials)

"""What counting, timing and watching an unmodified script's steps costs it."""

from functools import partial

from benchmarks.figures import measure
from tests.support.harness import BIN, ROOT, free_port, scratch_lab

SCRIPT = ROOT / "benchmarks/workers/inferred_step.py"


def trial(launcher):
    with scratch_lab() as lab:
        flags = ("--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
        clock, cpu = map(float, lab.start(BIN / launcher, *flags, SCRIPT).exits(0).out.split())
        return {"a step, us": clock, "the training thread's CPU, us": cpu}


if __name__ == "__main__":
    trials = {launcher: partial(trial, launcher) for launcher in ("torchrun", "meshrun")}
    measure("watching", "A step with a loader, DDP and one more collective, on 2 workers", trials)

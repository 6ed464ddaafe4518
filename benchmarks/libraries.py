"""What --snapshots costs an unmodified Trainer script, and what it saves beside checkpoints."""

import contextlib
import math
import os
import random
import signal
import time
from functools import partial
from typing import NamedTuple

from benchmarks.figures import measure
from benchmarks.launchers import HERE, meshrun, torchrun
from tests.support import harness
from tests.support.harness import scratch_lab, wait_until

# Young's rule gives the best interval for a crash this often.
SECONDS_BETWEEN_CRASHES = 60
SETTLING_SECONDS, TIMED_SECONDS, SKIPPED_BATCHES = 30, 20, 100_000


class Step(NamedTuple):
    number: int
    began: float
    ended: float
    pid: int


class Job:
    """Two hosts of one worker."""

    def __init__(self, lab, start, save_steps, wait):
        lab.environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        self._log = lab.folder / "steps"
        self._log.touch()
        for number in range(2):
            start(number, HERE / "workers/trainer.py", "log", self._log, save_steps, wait)
        wait_until(self.steps, "the first step")

    def steps(self):
        rows = map(str.split, self._log.read_text().split("\n")[:-1])
        return [Step(int(n), float(began), float(end), int(pid)) for n, began, end, pid in rows]

    def timed(self, seconds):
        """The mean seconds of a step, and of the gap before it, where saves and snapshots are."""
        before = len(self.steps())
        time.sleep(seconds)
        first, *steps = self.steps()[before:]
        whole = (steps[-1].ended - first.ended) / len(steps)
        return whole, whole - sum(step.ended - step.began for step in steps) / len(steps)

    def crash(self):
        """The seconds until a step that hadn't been made before."""
        last = self.steps()[-1]
        os.kill(last.pid, signal.SIGKILL)
        began = time.monotonic()
        time.sleep(0.2)
        highest = max(step.number for step in self.steps() if step.pid == last.pid)
        while not (new := [step for step in self.steps() if step.number > highest]):
            assert time.monotonic() < began + harness.PATIENCE
            time.sleep(1)
        return new[0].ended - began


@contextlib.contextmanager
def running(flags, save_steps=0, wait=0):
    with scratch_lab(sweep=True) as lab:
        start = torchrun(lab, devices=1) if flags is None else meshrun(lab, *flags, devices=1)
        yield Job(lab, start, save_steps, wait)


def trial(flags, wait=0):
    """With None for flags it is torchrun, and Trainer's own checkpoints. Each step also waits
    this long, as it would for a GPU."""
    with running(flags and [], wait=wait) as job:
        time.sleep(SETTLING_SECONDS if flags else 2)
        step, gap = job.timed(TIMED_SECONDS)
    save_steps = 0
    if flags is None:
        with running(None, save_steps=10) as job:
            save = 10 * (job.timed(5)[1] - gap)
        save_steps = round(math.sqrt(2 * save * SECONDS_BETWEEN_CRASHES) / step)
    with running(flags, save_steps, wait) as job:
        time.sleep(SETTLING_SECONDS if flags else 2)
        saving_step, saving_gap = job.timed(TIMED_SECONDS + random.random() * 2)
        recovery = job.crash()
    share = (saving_gap - gap) / saving_step
    return {
        "a step with no saving, ms": step * 1e3,
        "a step, ms": saving_step * 1e3,
        "saving, % of the time": share * 100,
        "crash to a new step, s": recovery,
        "lost for each crash, s": recovery + share * SECONDS_BETWEEN_CRASHES,
    }


def get_batch_samples(loader):
    """Only an iterator that the library's loop makes is followed, so this has Trainer's name."""
    return iter(loader)


def skipping():
    import torch

    from meshcoord._loops.loader import LoaderPlace

    def loader():
        return torch.utils.data.DataLoader(range(10**6), batch_size=8, shuffle=True)

    place, began = LoaderPlace(old := loader()), time.monotonic()
    batches = get_batch_samples(old)
    for _ in range(SKIPPED_BATCHES):
        next(batches)
    reading, state = time.monotonic() - began, place.state(SKIPPED_BATCHES)
    began = time.monotonic()
    LoaderPlace(new := loader()).resume(state)
    assert torch.equal(next(get_batch_samples(new)), next(batches))
    return {"to batch 100,000, s": time.monotonic() - began, "reading those batches, s": reading}


if __name__ == "__main__":
    harness.PATIENCE = 300
    trials = {
        "torchrun": partial(trial, None),
        "snapshots": partial(trial, ["--snapshots"]),
        "snapshots-waiting": partial(trial, ["--snapshots"], wait=0.05),
        "every-step": partial(trial, ["--snapshot-every", 1]),
        "skipping": skipping,
    }
    measure("libraries", "A tiny Trainer on 2 hosts", trials)

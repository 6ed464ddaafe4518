"""Kill workers and hosts at random moments, with no checkpoint on disk. Count the steps that are
repeated, and compare the final state with an undisturbed run's, bit for bit.

python -m tests.chaos.snapshots.run 56
"""

import contextlib
import itertools
import os
import signal
import sys
import time
from pathlib import Path
from random import Random

from tests.support.harness import scratch_lab, wait_until

MESHES = {"ddp": "dp=-1", "fsdp2": "dp=-1", "fsdp2_tp": "dp=-1,tp=2", "jax": "dp=-1"}
# The most steps that each may cost.
FAULTS = {
    "kill a worker": 1,
    "kill a host": 2,
    "die in the copy": 1,
    "drain": 0,
    "hang": 1,
    "kill the coordinator and a worker": 1,
    "preempt": 0,
}
STEP_SECONDS = 0.2


class Job:
    """Hosts of two devices each."""

    def __init__(self, lab, style, *flags, hosts=2, nnodes=2, seconds=STEP_SECONDS, arguments=()):
        self.lab, self.agents = lab, {}
        script = "train_jax.py" if style == "jax" else "train_torch.py"
        for name in ("common.py", script):
            lab.write(name, Path(__file__).with_name(name).read_text())
        flags = ("--devices-per-host", 2, "--mesh", MESHES[style], "--max-restarts", 1000, *flags)
        self._command, self._nnodes = (*flags, script, style, seconds, *arguments), nnodes
        self.coordinator = lab.serve()
        for _ in range(hosts):
            self.add_host()

    def add_host(self):
        name = f"h{len(self.agents)}"
        self.agents[name] = self.lab.agent(name, *self._command, nnodes=self._nnodes)

    def facts(self, key):
        return [each for agent in self.agents.values() for each in agent.facts if key in each]

    def last_step(self, generation):
        """The highest that any rank has finished."""
        with contextlib.suppress(FileNotFoundError):
            lines = map(str.split, (self.lab.folder / "done").read_text().splitlines())
            return max((int(step) for its, step in lines if int(its) == generation), default=0)
        return 0

    def start_of(self, generation):
        """The step that all ranks have restored, and the digest of its state."""
        status = self.lab.status(
            until=lambda s: s["generation"] >= generation and s["ranks"] and s["phase"] == "running"
        )

        def starts():
            told = [each for each in self.facts("start") if each["generation"] == generation]
            return len(told) >= len(status["ranks"]) and told

        told = wait_until(starts, "the ranks to start", self.__str__)
        [start] = {(each["start"], each["digest"]) for each in told}
        return start

    def protected(self, generation):
        """The status, once this generation's snapshots are being copied."""
        start, _ = self.start_of(generation)

        def has_copies(status):
            snapshot = status["snapshot"]
            return snapshot and snapshot["step"] > start + 1 and snapshot["copies"]

        return self.lab.status(until=has_copies)

    def inject(self, fault, rank):
        host = rank["host"]
        if fault in ("hang", "die in the copy"):
            self.lab.write("order", fault)
            os.rename(self.lab.folder / "order", self.lab.folder / f"order-{rank['rank']}")
        elif fault == "kill a host":
            self.agents[host].signal_all(signal.SIGKILL)
        elif fault == "preempt":
            self.agents[host].signal(signal.SIGTERM)
        elif fault == "drain":
            self.lab.ask("drain", "job", host).exits(0)
        elif fault == "kill a worker":
            os.kill(rank["pid"], signal.SIGKILL)
        else:
            self.coordinator.signal(signal.SIGKILL)
            os.kill(rank["pid"], signal.SIGKILL)
            self.coordinator = self.lab.serve()

    def finish(self, last):
        """The digest of the state after this step."""
        self.lab.write("last.new", str(last))
        os.rename(self.lab.folder / "last.new", self.lab.folder / "last")
        self.lab.status(until=lambda status: status["phase"] == "succeeded")
        [end] = wait_until(lambda: {(each["end"], each["digest"]) for each in self.facts("end")})
        assert end[0] == last
        return end[1]

    def __str__(self):
        return "\n".join(map(str, self.agents.values()))


def undisturbed(style, last):
    with scratch_lab() as lab:
        lab.write("last", str(last))
        return Job(lab, style, seconds=0).finish(last)


def play(lab, style, faults, random):
    """Returns the steps that each fault has cost, and whether the end is as if none had come."""
    job, costs = Job(lab, style, "--hang-timeout", 5), []
    for generation, fault in enumerate(faults):
        status = job.protected(generation)
        if fault in ("kill a host", "drain", "preempt"):
            job.add_host()
            lab.status(until=lambda s: any(host["state"] == "spare" for host in s["hosts"]))
        time.sleep(random.uniform(0, 2 * STEP_SECONDS))
        job.inject(fault, random.choice(status["ranks"]))
        start, _ = job.start_of(generation + 1)
        costs.append(job.last_step(generation) - start)
    last = max(start, job.last_step(len(faults))) + 10
    return costs, job.finish(last) == undisturbed(style, last)


def main(count, seed=0):
    random, is_right = Random(seed), True
    for style in MESHES:
        faults = list(itertools.islice(itertools.cycle(FAULTS), count // len(MESHES)))
        with scratch_lab() as lab:
            costs, is_equal = play(lab, style, faults, random)
        for fault, cost in zip(faults, costs, strict=True):
            is_right &= (is_within := 0 <= cost <= FAULTS[fault])
            print(f"{'' if is_within else 'WRONG: '}{style}, {fault}: {cost} repeated")
        print(
            f"{style} ends bit-equal" if is_equal else f"WRONG: {style} ends otherwise", flush=True
        )
        is_right &= is_equal
    sys.exit(not is_right)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

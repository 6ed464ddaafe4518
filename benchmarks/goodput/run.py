"""One training run on machines of its own, and the faults that strike it."""

import contextlib
import os
import signal
import statistics
import time
from collections import defaultdict
from typing import NamedTuple

import psutil

from benchmarks.goodput.contenders import PEERS, WORKERS, no_launcher
from tests.support.harness import kill_all, scratch_lab
from tests.support.network import Network

# The least that `--hang-timeout auto` allows.
HANG_TIMEOUT = 5
# The steps between two saves that compete with training. docs/performance.md says why.
INTERVAL = int(os.environ.get("INTERVAL", 6))
_LONGEST_GAP = 120


class Step(NamedTuple):
    ended: float
    cpu_seconds: float
    number: int
    host: int
    pid: int


class Run:
    def __init__(self, lab, network, contender, steps, hang_timeout, waits):
        self._lab, self._contender, self._hosts, self._steps = lab, contender, [], []
        head, *self._machines = machines = [network.machine() for _ in range(5)]
        for machine in machines:
            machine.resolve({each.namespace: each.address for each in machines})
        lab.environment |= {
            "PYTHONPATH": str(PEERS) if contender.needs_peers else "",
            "GLOO_SOCKET_IFNAME": "eth0",
            "OMP_NUM_THREADS": "1",
            "HANG_TIMEOUT": str(hang_timeout),
            "INTERVAL": str(INTERVAL),
            "SNAPSHOT_INTERVAL": str(1 if waits else INTERVAL),
            "WAITS": "yes" * waits,
            "WORK": contender.work,
        }
        self._command = contender.set_up(lab, head, self._machines[0])
        self._script = WORKERS / contender.script, steps
        (lab.folder / "steps").touch()

    def add_host(self):
        number = len(self._hosts)
        command, settings = (*self._command(number), *self._script), {"HOST": str(number)}
        self._hosts.append(self._lab.start(*command, env=settings, inside=self._machines[number]))

    def steps(self):
        """Each line is parsed once, so that a long run is polled as cheaply as a short one."""
        lines = (self._lab.folder / "steps").read_text().splitlines()[len(self._steps) :]
        for row in map(str.split, lines):
            self._steps.append(Step(*map(float, row[:2]), *map(int, row[2:])))
        return self._steps

    def wait_for(self, number):
        """When a rank first got that far. Polling slowly leaves the cores to the workers."""
        began = time.monotonic()
        while not (reached := [step for step in self.steps() if step.number >= number]):
            latest = max([began, *(step.ended for step in self.steps())])
            if time.monotonic() > latest + _LONGEST_GAP:
                raise TimeoutError("\n".join(map(str, self._hosts)))
            time.sleep(0.2)
        return reached[0].ended

    def first_new_step_after(self, moment):
        time.sleep(max(0.0, moment - time.monotonic()))
        number = 1 + max(step.number for step in self.steps() if step.ended <= moment)
        self.wait_for(number)
        return next(step for step in self.steps() if step.number >= number)

    def strike(self, kind):
        """The victim is never on the first host, which has torchrun's store."""
        victim = next(step for step in reversed(self.steps()) if step.host)
        if self._contender.set_up is no_launcher:
            for pid in {step.host: step.pid for step in self.steps()}.values():
                os.kill(pid, signal.SIGKILL)
            return
        if kind == "lost host":
            agent = psutil.Process(self._hosts[victim.host].pid)
            kill_all([agent, *agent.children(recursive=True)])
            self._lab.cue(kind)
        elif kind == "silent host":
            self._machines[victim.host].drop()
        else:
            os.kill(victim.pid, signal.SIGKILL if kind == "crash" else signal.SIGUSR2)
        if kind.endswith("host") and not self._contender.spares:
            self.add_host()

    def cpu_seconds(self, after, until):
        """Of those steps' gradients, at the speed that the machine had while it made them.

        Each counts as on its slower rank, for which the other waits.
        """
        firsts, made = {step.pid: step for step in reversed(self.steps())}, defaultdict(list)
        for step in self.steps():
            if step != firsts[step.pid] and after < step.number <= until:
                made[step.number].append(step.cpu_seconds)
        return (until - after) * statistics.mean(max(each[-2:]) for each in made.values())


@contextlib.contextmanager
def running(contender, steps, spares, hang_timeout=None, waits=False):
    with contextlib.closing(Network()) as network, scratch_lab(sweep=True) as lab:
        timeout = hang_timeout or contender.collective_timeout or HANG_TIMEOUT
        run = Run(lab, network, contender, steps, timeout, waits)
        for _ in range(2 + spares):
            run.add_host()
            time.sleep(1)  # So that the first two are the ones that train.
        yield run

"""Inject faults of mixed kinds into real training, and check each verdict and the final loss.

python -m tests.chaos.run 300
"""

import contextlib
import itertools
import json
import os
import signal
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

from tests.chaos.control_plane import TROUBLES, ControlPlane
from tests.support.harness import is_alive, make_unkillable, scratch_lab, wait_until

# What each fault should be called. None is for a restart that is no failure.
KINDS = {
    "raise": "exception",
    "exit": "exit",
    "return": "exit",
    "kill": "signal",
    "segfault": "signal",
    "sleep": "hang",
    "suspend": "hang",
    "kill host": "host_lost",
    "freeze host": "host_lost",
    "preempt host": "host_lost",
    "wedge host": "host_lost",
    "drain host": None,
    "sigterm": None,
    "full disk": "exception",
}
FAULTS_OF_WORKERS = [kind for kind in KINDS if not kind.endswith("host")]
SCRIPTS = {
    "torch": """
        import torch, worker

        def total(session, array):
            torch.distributed.all_reduce(tensor := torch.tensor(array))
            return tensor.numpy()

        worker.train(total)
    """,
    "jax": """
        import jax, numpy, worker
        from jax.sharding import NamedSharding, PartitionSpec

        add = jax.jit(lambda rows: rows.sum(axis=0))

        def total(session, array):
            layout = NamedSharding(session.mesh, PartitionSpec("dp"))
            return numpy.asarray(add(jax.make_array_from_process_local_data(layout, array[None])))

        worker.train(total)
    """,
}
HOSTS, WORKERS, STEPS_BETWEEN = 2, 2, 6
FLAGS = (
    *("--nproc-per-node", WORKERS, "--mode", "per-device"),
    *("--max-restarts", 1000, "--hang-timeout", 5),
)


class Round(NamedTuple):
    """One generation: perhaps a trouble of the control plane, and the fault that ends it."""

    fault: str
    trouble: str = ""
    # The fault strikes during the trouble, and not after it.
    overlaps: bool = False


@dataclass
class Tally:
    faults: int = 0
    verdicts: int = 0
    wrong: list[str] = field(default_factory=list)
    healthy_workers_ended: int = 0


class Training:
    def __init__(self, lab, plane, runtime, job, tally):
        self._lab, self._plane, self._job, self._tally = lab, plane, job, tally
        self._script = lab.script(SCRIPTS[runtime])
        self._names = (f"{job}{number}" for number in itertools.count())
        self._agents = {}

    def run(self, rounds, steps, random, say):
        """The final loss."""
        lab = self._lab
        # A fault's step is far enough from the last one's for every rank to have called step().
        faults = [
            (each.fault, random.randrange(HOSTS * WORKERS), STEPS_BETWEEN * n + random.randrange(2))
            for n, each in enumerate(rounds, start=1)
        ]
        lab.write("worker.py", Path(__file__).with_name("worker.py").read_text())
        lab.write("faults.json", json.dumps([faults, steps]))
        (lab.folder / "checkpoint.json").unlink(missing_ok=True)
        for _ in range(HOSTS):
            self._add_host()
        for generation, (each, (_, rank, _)) in enumerate(zip(rounds, faults, strict=True)):
            say(self._play(each, generation, rank))
        agents = self._agents.values()
        [loss] = {facts["loss"] for agent in agents for facts in agent.exits(0).facts}
        return loss

    def _play(self, round, generation, rank):
        lab, tally, fault = self._lab, self._tally, round.fault
        wait_until(
            (lab.folder / f"due-{generation}").exists, f"generation {generation}", self.__str__
        )
        ranks = self._settled_status()["ranks"]
        host, pid = ranks[rank]["host"], ranks[rank]["pid"]
        if not generation:
            self._plane.back_up()
        if round.trouble and not round.overlaps:
            with self._plane.trouble(round.trouble, host):
                pass
            self._settled_status()
            tally.healthy_workers_ended += sum(not is_alive(each["pid"]) for each in ranks)
            assert not tally.healthy_workers_ended, f"{round.trouble} has ended workers\n{self}"
        if generation % 3 == 2 and round.trouble != "restore backup":
            self._plane.back_up()

        if fault.endswith("host"):
            self._add_host().wait_for("as a spare")
        with contextlib.ExitStack() as afterwards:
            trouble = self._plane.trouble(round.trouble, host)
            with trouble if round.overlaps else contextlib.nullcontext():
                self._strike(fault, generation, host, pid, afterwards)
            why = self._verdict_on(generation)
        lab.cue(f"judged-{generation}")

        cause = why["cause"] if why["generation"] == generation else {}
        expected = KINDS[fault] and (KINDS[fault], host, None if fault.endswith("host") else rank)
        found = (cause["kind"], cause["host"], cause["rank"]) if cause else None
        line = f"{' '.join(map(str, round))}, rank {rank}: {cause.get('message', 'no failure')}"
        tally.faults += 2 if round.trouble else 1
        tally.verdicts += 1
        if found != expected:
            tally.wrong.append(line := f"WRONG: {line}")
        return line

    def _strike(self, fault, generation, host, pid, afterwards):
        if not fault.endswith("host"):
            self._lab.cue(f"strike-{generation}")
            return
        agent = self._agents.pop(host)
        match fault:
            case "kill host":
                agent.signal(signal.SIGKILL)
            case "preempt host":
                agent.signal_all(signal.SIGTERM)
            case "drain host":
                self._lab.ask("drain", self._job, host).exits(0)
            case "freeze host":
                agent.signal_all(signal.SIGSTOP)
                afterwards.callback(agent.signal_all, signal.SIGKILL)
            case "wedge host":
                afterwards.callback(agent.signal, signal.SIGKILL)
                afterwards.callback(make_unkillable(self._lab, pid).signal, signal.SIGKILL)
                os.kill(pid, signal.SIGKILL)

    def _add_host(self):
        name = next(self._names)
        flags = (*FLAGS, "--coordinator", self._plane.address_for(name), self._script)
        self._agents[name] = self._lab.agent(name, *flags, job=self._job, nnodes=HOSTS)
        return self._agents[name]

    def _settled_status(self):
        def is_settled(status):
            return all(each["state"] == "initialized" for each in status["ranks"])

        return self._lab.status(self._job, until=is_settled)

    def _verdict_on(self, generation):
        def is_over(status):
            assert status["phase"] not in ("failed", "succeeded"), status["reason"]
            return status["generation"] > generation

        self._lab.status(self._job, until=is_over)
        with self._lab.client() as client:
            return client.why(self._job)

    def __str__(self):
        return "\n".join(map(str, self._agents.values()))


def storm(lab, runtime, rounds, seed, say=lambda line: None):
    """Raises if the loss is not an undisturbed run's, or a process is left."""
    steps, tally = STEPS_BETWEEN * (len(rounds) + 1), Tally()
    with contextlib.closing(ControlPlane(lab)) as plane:
        expected = Training(lab, plane, runtime, "calm", tally).run([], steps, Random(seed), say)
        loss = Training(lab, plane, runtime, "storm", tally).run(rounds, steps, Random(seed), say)
    assert loss == expected, f"the final loss is {loss}, and {expected} when undisturbed"
    wait_until(lambda: not lab.living(), "every process to end", lab.living)
    return tally


def draw_rounds(faults, random):
    """Rounds with this many faults in all. A trouble counts as one."""
    # A host with an unkillable worker takes half a minute to give up, so there are only two.
    quick = itertools.cycle(kind for kind in KINDS if kind != "wedge host")
    kinds, troubles = itertools.chain(["wedge host"] * 2, quick), itertools.cycle(TROUBLES)
    rounds = []
    while faults:
        kind, trouble = next(kinds), next(troubles) if faults > 1 and random.random() < 0.6 else ""
        # With one link cut or one host missing as well, more than one verdict would be right.
        may_overlap = trouble not in ("", "cut link") and kind in FAULTS_OF_WORKERS
        rounds.append(Round(kind, trouble, may_overlap and random.random() < 0.6))
        faults -= 2 if trouble else 1
    random.shuffle(rounds)
    return rounds


def main(faults, seed=0):
    is_right = True
    for runtime in SCRIPTS:
        rounds = draw_rounds(faults // len(SCRIPTS), Random(f"{runtime} {seed}"))
        with scratch_lab() as lab:
            tally = storm(lab, runtime, rounds, seed, partial(print, runtime, flush=True))
        print(
            f"{runtime}: {tally.faults} faults, {sum(each.overlaps for each in rounds)} pairs of "
            f"them overlapping. {tally.verdicts - len(tally.wrong)} of {tally.verdicts} verdicts "
            f"right, {tally.healthy_workers_ended} healthy workers ended, and an equal final loss"
        )
        is_right &= not tally.wrong
    sys.exit(not is_right)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

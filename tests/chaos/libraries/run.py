"""Fail unmodified Trainer, Lightning and torchtitan scripts under --snapshots, at random moments.
Count the steps that are repeated, and compare all that happens with a run that has no flag.

python -m tests.chaos.libraries.run [WORD ...]    # the cases that have all these words
"""

import json
import os
import signal
import sys
import time
from pathlib import Path
from random import Random

from benchmarks.stacks import prepare_torchtitan, prepare_trl
from tests.support.harness import LONG_LAST_CALL, ROOT, scratch_lab, wait_until

CASES = [
    "trainer",
    "trainer three-ranks accumulation workers",
    "trainer evaluation workers persistent",
    "trainer stream",
    "trainer stream workers accumulation",
    "trainer trl",
    "trainer checkpoints",
    "trainer twice",
    "trainer shrink",
    "lightning",
    "lightning three-ranks accumulation workers reload",
    "lightning fsdp2",
    "lightning evaluation workers persistent",
    "lightning two-optimizers",
    "lightning stream",
    "lightning checkpoints",
    "lightning twice",
    "lightning shrink",
    "torchtitan",
    "torchtitan tp",
    "torchtitan checkpoints workers",
    "torchtitan shrink",
]
# The most steps that each may cost.
FAULTS = {"kill a worker": 1, "kill a host": 2, "hang": 1, "drain": 0}
RESTARTS = ("--max-restarts", 99)


def prepare(lab, case):
    """Returns the script and its arguments."""
    library, *words = case.split()
    lab.environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    for name in ("story.py", f"with_{library}.py"):
        lab.write(name, Path(__file__).with_name(name).read_text())
    if library == "torchtitan":
        lab.write("titan.py", (ROOT / "benchmarks/workers/titan.py").read_text())
        lab.write("flags", " ".join(prepare_torchtitan(lab)))
    if "trl" in words:
        prepare_trl(lab)
    return f"with_{library}.py", *words


def ranks_of(case):
    return 3 if "three-ranks" in case else 2


def events(lab):
    lines = (lab.folder / "events").read_text().splitlines() if has_begun(lab) else []
    return list(map(json.loads, lines))


def has_begun(lab):
    return (lab.folder / "events").exists()


def steps(lab):
    """Those that the first rank has made, in order."""
    return [step for _, rank, kind, step, _ in events(lab) if (rank, kind) == (0, "step")]


def history(lab, with_saves=True):
    """All that has happened, without repeats, and the checkpoints that are left."""
    happened = {json.dumps(each[1:]) for each in events(lab) if with_saves or each[2] != "save"}
    files = sorted(str(each.relative_to(lab.folder)) for each in lab.folder.glob("out-*/*"))
    return sorted(happened), files if with_saves else []


def undisturbed(case, python_path="", with_saves=True):
    with scratch_lab() as lab:
        lab.environment["PYTHONPATH"] = python_path or lab.environment["PYTHONPATH"]
        lab.meshrun("--nproc-per-node", ranks_of(case), *prepare(lab, case)).exits(0)
        return history(lab, with_saves)


def repeated(lab):
    """How many steps each restart has cost."""
    made = [
        (life, step) for life, rank, kind, step, _ in events(lab) if (rank, kind) == (0, "step")
    ]
    lives = sorted({life for life, _ in made})
    before = {life: {step for its, step in made if its < life} for life in lives}
    return [sum(its == life and step in before[life] for its, step in made) for life in lives[1:]]


class Job:
    """Hosts of one rank each."""

    def __init__(self, lab, case, *flags, spares=0, nnodes=None):
        self.lab = lab
        command = (*RESTARTS, "--snapshot-every", 1, LONG_LAST_CALL, *flags, *prepare(lab, case))
        lab.cue("slowly")
        lab.serve()
        self.agents = {
            name: lab.agent(name, *command, nnodes=nnodes or ranks_of(case))
            for name in "abcde"[: ranks_of(case) + spares]
        }

    def inject(self, fault, random):
        """Once this generation has made a few steps, and their snapshots are being copied."""
        made = len(steps(self.lab))
        wait_until(lambda: len(steps(self.lab)) >= made + 4, "some steps", self.__str__)
        time.sleep(random.uniform(0, 0.6))
        status = self.lab.status()
        rank = random.choice(status["ranks"])
        if fault == "hang":
            self.lab.cue(f"hang-{rank['rank']}")
        elif fault == "kill a host":
            self.agents[rank["host"]].signal_all(signal.SIGKILL)
        elif fault == "drain":
            with self.lab.client() as client:  # The job could finish while a command starts.
                client.drain("job", rank["host"])
        else:
            os.kill(rank["pid"], signal.SIGKILL)
        self.lab.status(until=lambda now: now["generation"] > status["generation"])

    def finish(self):
        (self.lab.folder / "slowly").unlink()
        self.lab.status(until=lambda status: status["phase"] == "succeeded")

    @property
    def errors(self):
        return "".join(agent.err for agent in self.agents.values())

    def __str__(self):
        return "\n".join(map(str, self.agents.values()))


def play(lab, case, faults, random):
    """Returns the steps that each fault has cost, and whether all went as if none had come."""
    spares = sum(fault in ("kill a host", "drain") for fault in faults)
    job = Job(lab, case, "--hang-timeout", 8, spares=spares)
    for fault in faults:
        job.inject(fault, random)
    job.finish()
    # At a drain, the library saves one more checkpoint.
    with_saves = "drain" not in faults
    return repeated(lab), history(lab, with_saves) == undisturbed(case, with_saves=with_saves)


def shrink(lab, case, faults, random):
    """As `play`. On fewer ranks the batches differ, so all that must hold is that no step lacks."""
    job = Job(lab, case, "--hang-timeout", 8, nnodes="1:2")
    for fault in faults:
        job.inject(fault, random)
    job.finish()
    made = sorted(set(steps(lab)))
    return repeated(lab), len(lab.status()["ranks"]) == 1 and made == list(range(1, made[-1] + 1))


def main(*words):
    random, is_right = Random(0), True
    for case in (each for each in CASES if set(words) <= set(each.split())):
        shrinks = "shrink" in case
        faults = ["kill a host", "kill a worker"] if shrinks else random.sample(list(FAULTS), 3)
        with scratch_lab() as lab:
            costs, is_sound = (shrink if shrinks else play)(lab, case, faults, random)
        paid = list(zip(faults, costs, strict=True))
        is_right &= (is_good := is_sound and all(cost <= FAULTS[fault] for fault, cost in paid))
        told = ", ".join(f"{fault}: {cost} repeated" for fault, cost in paid)
        end = ("on one rank" if shrinks else "bit-equal") if is_sound else "otherwise"
        print(f"{'' if is_good else 'WRONG: '}{case}: {told}; ends {end}", flush=True)
    sys.exit(not is_right)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Real training libraries, with no flag and no change: from a fault to the next step on every rank.

`--only NAME` runs one contender, such as `--only trainer/meshrun`.
"""

import json
import os
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import psutil

from benchmarks.figures import measure
from benchmarks.launchers import HERE, HOSTS, meshrun, torchrun
from tests.support import harness
from tests.support.harness import ROOT, kill_all, scratch_lab, title_of, wait_until

TRAINING_SECONDS = 20
TORCHTITAN = ROOT / "build/torchtitan/site-packages"
TRL = ROOT / "build/trl/site-packages"


class Stack(NamedTuple):
    script: str
    workers: int
    peers: tuple[str, ...]
    loses_host: bool = False
    # It returns the script's arguments.
    prepare: Callable = lambda lab: ["log"]


def prepare_torchtitan(lab):
    """Its package has neither the tokenizer nor the texts of its debug model."""
    assert TORCHTITAN.exists(), "run `make build/torchtitan` first"
    lab.environment["PYTHONPATH"] += f":{TORCHTITAN}"
    words = ["<s>", "</s>", *map(str, range(100))]
    model = {"type": "WordLevel", "vocab": {w: n for n, w in enumerate(words)}, "unk_token": "0"}
    tokenizer = {"model": model, "pre_tokenizer": {"type": "Whitespace"}}
    lab.write("tokenizer/tokenizer.json", json.dumps(tokenizer))
    lab.write("tokenizer/tokenizer_config.json", '{"bos_token": "<s>", "eos_token": "</s>"}')
    lab.write("texts/train.jsonl", (json.dumps({"text": " ".join(words[2:])}) + "\n") * 1000)
    flags = """
        --model.name llama3 --model.flavor debugmodel --model.hf-assets-path tokenizer
        --training.dataset c4_test --training.dataset-path texts --training.steps 1000000
        --training.local-batch-size 1 --training.seq-len 16 --optimizer.implementation foreach
        --training.mixed-precision-param float32 --activation-checkpoint.mode none
    """
    return flags.split()


def prepare_trl(lab):
    assert TRL.exists(), "run `make build/trl` first"
    lab.environment["PYTHONPATH"] += f":{TRL}"
    return ["log"]


STACKS = {
    "trainer": Stack("trainer.py", 2, ("torchrun",), loses_host=True),
    "trl": Stack("trl_lora.py", 2, ("torchrun",), prepare=prepare_trl),
    "lightning": Stack("lightning_module.py", 2, ("--no-warm",), loses_host=True),
    "accelerate": Stack("accelerate_loop.py", 2, ("torchrun",)),
    "torchtitan": Stack("titan.py", 1, ("torchrun",), prepare=prepare_torchtitan),
    "flax": Stack("flax_model.py", 1, ("--no-warm",), loses_host=True),
}


class Steps:
    """The log to which every rank adds a line at every step."""

    def __init__(self, lab, world):
        self.path, self._world = lab.folder / "log", world
        self.path.touch()
        self.pids, self._old, self._offset = {}, set(), 0

    def seconds_for(self, action, explain):
        """From the action until every rank has made a step in a new process."""
        self._old |= set(self.pids.values())
        self.pids, firsts, began = {}, {}, time.monotonic()
        action()

        def have_all_stepped():
            with self.path.open("rb") as file:
                file.seek(self._offset)
                for line in filter(lambda line: line.endswith(b"\n"), file):
                    self._offset += len(line)
                    when, rank, pid = line.split()
                    if int(pid) not in self._old:
                        self.pids[int(rank)] = int(pid)
                        firsts.setdefault(int(rank), float(when))
            return len(firsts) == self._world

        wait_until(have_all_stepped, "a step on every rank", explain)
        return max(firsts.values()) - began


class Job:
    def __init__(self, lab, stack, contender):
        lab.environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        self.hosts, self.steps = [], Steps(lab, HOSTS * stack.workers)
        self._lab, self._script = lab, HERE / "workers" / stack.script
        self._arguments = stack.prepare(lab)
        if contender == "torchrun":
            self._start = torchrun(lab, devices=stack.workers)
        else:
            flags = [] if contender == "meshrun" else [contender]
            self._start = meshrun(lab, *flags, devices=stack.workers)

    def add_hosts(self, count=HOSTS):
        for _ in range(count):
            # No host learns from what another has seen.
            number = len(self.hosts)
            cache = {"XDG_CACHE_HOME": str(self._lab.home / f"cache-{number}")}
            self.hosts.append(self._start(number, self._script, *self._arguments, env=cache))

    def add_hosts_and_a_spare(self):
        """The spare comes once the others have workers, so that it can't take a slot."""
        self.add_hosts()
        wait_until(lambda: all(map(self._has_workers, self.hosts)), "the workers", self.__str__)
        self.add_hosts(1)

    def seconds_for(self, action):
        return self.steps.seconds_for(action, explain=self.__str__)

    def _has_workers(self, host):
        titles = map(title_of, psutil.Process(host.pid).children(recursive=True))
        return any(title[1:3] == ["-u", str(self._script)] for title in titles)

    def __str__(self):
        return "\n".join(map(str, self.hosts))


def trial(name, stack, contender):
    with scratch_lab(sweep=True) as lab:
        job = Job(lab, stack, contender)
        figures = {"launch, s": job.seconds_for(job.add_hosts)}
        time.sleep(TRAINING_SECONDS)
        figures["PSS, MB"] = sum(map(pss, lab.living())) / 1e6
        victim = job.steps.pids[HOSTS * stack.workers - 1]
        figures["worker killed, s"] = job.seconds_for(partial(os.kill, victim, signal.SIGKILL))
    if stack.loses_host:
        with scratch_lab(sweep=True) as lab:
            job = Job(lab, stack, contender)
            job.seconds_for(job.add_hosts_and_a_spare)
            time.sleep(TRAINING_SECONDS)
            agent = psutil.Process(job.hosts[1].pid)
            everything = [agent, *agent.children(recursive=True)]
            figures["host killed, s"] = job.seconds_for(partial(kill_all, everything))
    return {f"{name}: {figure}": value for figure, value in figures.items()}


def pss(process):
    try:
        return process.memory_full_info().pss
    except psutil.NoSuchProcess:  # A loader's process, at the end of an epoch.
        return 0


if __name__ == "__main__":
    harness.PATIENCE = 300
    trials = {
        f"{name}/{contender}": partial(trial, name, stack, contender)
        for name, stack in STACKS.items()
        for contender in (*stack.peers, "meshrun")
    }
    measure("stacks", f"To a step on every rank of {HOSTS} hosts", trials)

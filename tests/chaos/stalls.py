"""Hang, mismatch and slow down one rank of unmodified scripts, and check that it is the one named.

python -m tests.chaos.stalls 100
"""

import contextlib
import itertools
import json
import sys
from pathlib import Path
from random import Random
from typing import NamedTuple

from tests.support.harness import scratch_lab, wait_until

STYLES = ("ddp", "fsdp2", "tensor_parallel", "pipeline", "trainer", "lightning")
HANGS = ("sleep", "spin", "lock", "read", "hold the GIL", "suspend")
STEPS_TO_NAME, TARGET = 100, 0.99


class Fault(NamedTuple):
    kind: str
    rank: int
    step: int = 5
    slowdown: float = 1.0


def start(lab, style, faults, *flags):
    """Two hosts of two ranks, with a generation for each fault."""
    script = lab.script(Path(__file__).with_name("unmodified.py").read_text())
    lab.write("faults.json", json.dumps(faults))
    lab.serve()
    flags = ("--nproc-per-node", 2, "--max-restarts", len(faults) - 1, *flags)
    return lab.agents(*flags, script, style, env={"HF_HUB_OFFLINE": "1"})


def last_step(lab, generation):
    """The faulty rank's latest step, and when it began."""

    def read():
        with contextlib.suppress(FileNotFoundError):
            return (lab.folder / f"step-{generation}").read_text().split()

    step, began = wait_until(read, "a step")
    return int(step), float(began)


def named_as_slow(lab, generation, fault):
    def has_answer(status):
        is_late = last_step(lab, generation)[0] > fault.step + STEPS_TO_NAME
        return status["generation"] == generation and (status["stragglers"] or is_late)

    stragglers = lab.status(until=has_answer)["stragglers"]
    steps = last_step(lab, generation)[0] - fault.step
    lab.cue(f"end-{generation}")
    ranks = [each["rank"] for each in stragglers]
    message = "; ".join(each["message"] for each in stragglers) or "no rank is named"
    expected = [fault.rank] if fault.slowdown > 1 else []
    return ranks == expected, f"after {steps} steps, {message}"


def named_as_cause(lab, generation, fault):
    lab.status(
        until=lambda status: status["generation"] > generation or status["phase"] == "failed"
    )
    with lab.client() as client:
        cause = client.why("job")["cause"]
    place = "suspended" if fault.kind == "suspend" else "in load_batch"
    is_right = (cause["kind"], cause["rank"]) == ("hang", fault.rank) and place in cause["detail"]
    return is_right, cause["message"]


def play(lab, style, faults):
    """Yields whether each fault was named rightly, and what was said."""
    agents = start(lab, style, faults, "--hang-timeout", 3)
    for generation, fault in enumerate(faults):
        judge = named_as_slow if fault.kind == "slow" else named_as_cause
        is_right, said = judge(lab, generation, fault)
        yield is_right, f"{style}, {' '.join(map(str, fault))}: {said}"
    for agent in agents:
        agent.exits(1)


def draw_faults(count, random):
    hangs = itertools.cycle(HANGS)
    for kind in itertools.islice(itertools.cycle(["hang", "slow", "hang", "mismatch"]), count):
        slowdown = random.choice([1, 1.25, 1.25, 1.5, 2]) if kind == "slow" else 1
        rank, step = random.randrange(4), random.randrange(3, 20)
        yield Fault(next(hangs) if kind == "hang" else kind, rank, step, slowdown)


def main(count, seed=0):
    right, random = 0, Random(seed)
    for number, style in enumerate(STYLES):
        faults = list(draw_faults(len(range(number, count, len(STYLES))), random))
        with scratch_lab() as lab:
            for is_right, line in play(lab, style, faults):
                right += is_right
                print(line if is_right else f"WRONG: {line}", flush=True)
    print(f"{right} of {count} named rightly")
    sys.exit(right < TARGET * count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

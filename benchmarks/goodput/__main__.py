"""Training time lost to a fault a minute, on two hosts with a spare. It needs root.

Each contender runs with steps that wait, as for a GPU, and with steps that compute.
"""

import functools
import json
import os
import random
import sys
import time
from collections import Counter

from benchmarks.figures import RESULTS, measure
from benchmarks.goodput.contenders import CONTENDERS, Contender, torchrun
from benchmarks.goodput.run import running

FAULTS, MINUTE = ("crash", "lost host", "hang"), 60
# For every launcher and spare to settle before the clock starts.
SETTLING_SECONDS, UNDISTURBED_STEPS = 10, 60
# Each later run of a contender takes the next schedule.
FIRST_SEED = int(os.environ.get("FIRST_SEED", 1))
CURVES = RESULTS / "goodput-steps"

runs_made = Counter()


@functools.cache
def undisturbed(work, waits):
    """With no fault and no saving: a step's seconds, and its gradients' CPU seconds."""
    first, last = 3, 3 + UNDISTURBED_STEPS
    with running(Contender(torchrun, "no_saving.py", work), last, spares=0, waits=waits) as run:
        length = run.wait_for(last) - run.wait_for(first)
        return length / UNDISTURBED_STEPS, run.cpu_seconds(first, last) / UNDISTURBED_STEPS


def trial(name, contender, waits):
    """A contender that stalls keeps the figures that it has so far, and the others go on."""
    figures = {}
    try:
        figures.update(train_through_faults(name, contender, waits))
    except TimeoutError as outputs:
        print(f"{name} stalled:\n{outputs}", file=sys.stderr)
    return figures


def train_through_faults(name, contender, waits):
    seed = FIRST_SEED + runs_made[name]
    runs_made[name] += 1
    draw, (pace, cpu_seconds) = random.Random(seed), undisturbed(contender.work, waits)

    def needed(first, last):
        """This machine's speed drifts, so steps that compute are taken at the speed that it had."""
        steps = last.number - first.number
        return pace * (steps if waits else run.cpu_seconds(first.number, last.number) / cpu_seconds)

    with running(contender, 10**6, contender.spares, waits=waits) as run:
        marks = [began := run.first_new_step_after(run.wait_for(1) + SETTLING_SECONDS)]
        for minute, kind in enumerate(FAULTS):
            start = began.ended + minute * MINUTE
            time.sleep(max(0.0, start + draw.uniform(0.2, 0.5) * MINUTE - time.monotonic()))
            struck = time.monotonic()
            run.strike(kind)
            marks.append(run.first_new_step_after(start + MINUTE))
            first, last = marks[-2:]
            yield f"{kind}, s lost in its minute", last.ended - first.ended - needed(first, last)
            # One more step may get through after the fault.
            before = max((s for s in run.steps() if s.ended < struck), key=lambda s: s.number)
            gap = run.wait_for(before.number + 2) - before.ended
            usual = needed(first, last) / (last.number - first.number)
            yield f"{kind}, of that until training is past it", gap - 2 * usual
        steps = [step for step in run.steps() if step.host == 0 and step.ended >= began.ended]
        total = needed(began, marks[-1])
    if seed == 1:
        CURVES.mkdir(parents=True, exist_ok=True)
        usual = total / (marks[-1].number - began.number)
        points = [(s.ended - began.ended, (s.number - began.number) * usual) for s in steps]
        (CURVES / f"{name}.json").write_text(json.dumps(points))
    yield "goodput, %", 100 * total / (marks[-1].ended - began.ended)
    yield "an undisturbed step, s", total / (marks[-1].number - began.number)


trials = {
    name: functools.partial(trial, name, contender, case == "waits")
    for case in ("waits", "computes")
    for name, contender in ((f"{case}: {each}", its) for each, its in CONTENDERS.items())
}
measure("goodput", __doc__, trials)

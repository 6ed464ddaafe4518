"""Training time lost to a fault a minute, on two hosts with a spare. It needs root.

A minute's steps are measured anew by each command, so compare only contenders that ran in one.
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

FAULTS = ("crash", "lost host", "hang")
UNDISTURBED_STEPS = 60
# Made before the clock starts, so that every launcher and spare has settled.
FIRST = 15
# Each later run of a contender takes the next schedule.
FIRST_SEED = int(os.environ.get("FIRST_SEED", 1))

CURVES = RESULTS / "goodput-steps.json"

runs_made, curves = Counter(), {}


@functools.cache
def undisturbed(work, seed):
    """Train with no fault and no saving, and return the stretch and the steps in a minute.

    The stretch is the run's length over its gradients' CPU seconds. A shared machine's speed
    drifts, so other runs are set against this one at their own speed.
    """
    first, last = 3, 3 + UNDISTURBED_STEPS
    with running(Contender(torchrun, "no_saving.py", work), last, spares=0) as run:
        length = run.wait_for(last) - run.wait_for(first)
        stretch = length / run.cpu_seconds(first, last)
    return stretch, round(UNDISTURBED_STEPS * 60 / length)


def trial(name):
    """A contender that stalls keeps the figures that it has so far, and the others go on."""
    figures = {}
    try:
        figures.update(train_through_faults(name))
    except TimeoutError as outputs:
        print(f"{name} stalled:\n{outputs}", file=sys.stderr)
    return figures


def train_through_faults(name):
    contender, seed = CONTENDERS[name], FIRST_SEED + runs_made[name]
    runs_made[name] += 1
    stretch, steps_a_minute = undisturbed(contender.work, seed)
    draw, last, needed = random.Random(seed), FIRST + steps_a_minute * len(FAULTS), []
    with running(contender, last, contender.spares) as run:
        began = run.wait_for(FIRST)
        for kind, start in zip(FAULTS, range(FIRST, last, steps_a_minute), strict=True):
            last_whole = start + int(steps_a_minute * draw.uniform(0.2, 0.6))
            ended = run.wait_for(last_whole)
            usual = stretch * run.cpu_seconds(last_whole - 1, last_whole)
            time.sleep(max(0.0, ended + draw.uniform(0.3, 0.9) * usual - time.monotonic()))
            run.strike(kind)
            took = run.wait_for(start + steps_a_minute) - run.wait_for(start)
            needed.append(stretch * run.cpu_seconds(start, start + steps_a_minute))
            yield f"{kind}, s lost in its minute", took - needed[-1]
            # One more step may get through after the fault.
            gap = run.wait_for(last_whole + 2) - ended - 2 * usual
            yield f"{kind}, of that until training is past it", gap
        length = run.wait_for(last) - began
        steps = [step for step in run.steps() if step.host == 0 and step.ended >= began]
    pace = sum(needed) / (last - FIRST)
    if seed == 1:
        keep_curve(name, [((step.ended - began) / pace, step.number - FIRST) for step in steps])
    yield "goodput, %", 100 * sum(needed) / length
    yield "an undisturbed step, s", pace
    yield "undisturbed s between faults", pace * steps_a_minute


def keep_curve(name, points):
    curves[name] = points
    RESULTS.mkdir(parents=True, exist_ok=True)
    CURVES.write_text(json.dumps(curves))


measure("goodput", __doc__, {name: functools.partial(trial, name) for name in CONTENDERS})

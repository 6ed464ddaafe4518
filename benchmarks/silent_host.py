"""From a host's falling silent to the next step on a spare, in `goodput`'s job. It needs root."""

import math
import time
from functools import partial

from benchmarks.figures import measure
from benchmarks.goodput.contenders import CONTENDERS
from benchmarks.goodput.run import INTERVAL, running

# With the first, the workers' own errors confirm the loss. The second is torch's default for Gloo.
COLLECTIVE_TIMEOUTS = (3, 1800)


def trial(contender):
    figures = {}
    for timeout in COLLECTIVE_TIMEOUTS:
        with running(contender, 1000, contender.spares, hang_timeout=timeout) as run:
            run.wait_for(struck := 2 * INTERVAL + 2)
            began, old = time.monotonic(), {step.pid for step in run.steps()}
            run.strike("silent host")
            try:
                run.wait_for(struck + 2)
                back = min(step.ended for step in run.steps() if step.pid not in old)
            except TimeoutError:
                back = math.inf
            figures[f"with a collective timeout of {timeout} s"] = back - began
    return figures


names = ("torchrun", "meshrun, torchrun's script")
measure("silent_host", __doc__, {name: partial(trial, CONTENDERS[name]) for name in names})

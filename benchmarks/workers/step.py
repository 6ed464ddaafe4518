"""What `session.step()` and `session.should_stop` cost, beside a call that does nothing.

meshrun benchmarks/workers/step.py
"""

import statistics
import timeit

import meshcoord

CALLS, RUNS = 10**6, 5


def microseconds(statement, **names):
    runs = timeit.repeat(statement, number=CALLS, repeat=RUNS, globals=names)
    return statistics.median(runs) / CALLS * 1e6


with meshcoord.init(groups=False) as session:
    ours = microseconds("session.step(7); session.should_stop", session=session)
    peer = microseconds("nothing(7)", nothing=lambda step: None)
    print(f"step() and should_stop: {ours:.2f} us, or {ours / peer:.0f} empty calls")

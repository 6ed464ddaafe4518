"""What counting an unmodified script's steps costs, beside the same step with our hook taken out.

meshrun benchmarks/workers/inferred_step.py
"""

import statistics
import timeit

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks

CALLS, RUNS = 10**4, 15


def microseconds():
    return timeit.timeit(optimizer.step, number=CALLS) / CALLS * 1e6


optimizer, ours = torch.optim.SGD([torch.zeros(1, requires_grad=True)]), dict(hooks)
assert ours, "run this under meshrun"
costs = []
for _ in range(RUNS):
    hooks.clear()
    without = microseconds()
    hooks.update(ours)
    costs.append(microseconds() - without)
cost = statistics.median(costs)
print(f"counting a step: {cost:.2f} us, or {cost / 10_000:.3%} of a 10 ms step")

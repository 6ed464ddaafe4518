"""Prints the microseconds of a very small DDP step, for `benchmarks.watching`."""

import os
import timeit

import torch
import torch.distributed as dist

CALLS, RUNS = 200, 15


def step():
    model(next(batches)).sum().backward()
    dist.all_reduce(total)
    optimizer.step()


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer, total = torch.optim.SGD(model.parameters(), lr=0), torch.zeros(1)
batches = iter(torch.utils.data.DataLoader(torch.ones(CALLS * RUNS, 1)))
seconds = min(timeit.repeat(step, number=CALLS, repeat=RUNS))
if os.environ["RANK"] == "0":
    print(seconds / CALLS * 1e6, flush=True)
dist.barrier()
os._exit(0)  # Gloo's threads sometimes abort a Python that is finalizing.

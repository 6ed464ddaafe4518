"""Prints a very small DDP step's microseconds, on the clock and of its thread's CPU."""

import os
import time
import timeit

import torch
import torch.distributed as dist

CALLS, RUNS = 200, 10


def step():
    model(next(batches)).sum().backward()
    dist.all_reduce(total)
    optimizer.step()


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer, total = torch.optim.SGD(model.parameters(), lr=0), torch.zeros(1)
batches = iter(torch.utils.data.DataLoader(torch.ones(2 * CALLS * RUNS, 1)))
timers = (time.perf_counter, time.thread_time)
seconds = [min(timeit.repeat(step, timer=timer, number=CALLS, repeat=RUNS)) for timer in timers]
if os.environ["RANK"] == "0":
    print(*(each / CALLS * 1e6 for each in seconds), flush=True)
dist.barrier()
os._exit(0)  # Gloo's threads sometimes abort a Python that is finalizing.

"""An unmodified torchrun script. Each worker logs the time of its first all-reduce."""

import os
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
with open(sys.argv[1], "a") as log:
    log.write(f"{time.monotonic()} {dist.get_rank()} {os.getpid()}\n")

# Go on as training would, so that the peers of a killed worker notice.
for _ in range(6000):
    dist.all_reduce(torch.ones(1))
    time.sleep(0.05)

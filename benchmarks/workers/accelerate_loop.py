"""A training loop of the user's own, with Accelerate."""

import os
import sys
import time

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

if __name__ == "__main__":
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(8, 8)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), DataLoader(torch.randn(4096, 8), 2)
    )
    for _ in range(10**4):
        for batch in loader:
            accelerator.backward((model(batch) - batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            with open(sys.argv[1], "a") as log:
                log.write(f"{time.monotonic()} {accelerator.process_index} {os.getpid()}\n")

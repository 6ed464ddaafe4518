"""torchtitan's debug model and its own training loop, with stand-ins for what only a GPU has."""

import os
import time
from types import SimpleNamespace

import torch
import torch.distributed.fsdp

torch._utils._get_available_device_type = lambda: "cpu"
vars(torch.cpu).update(
    current_device=lambda: 0,
    empty_cache=lambda: None,
    get_device_name=lambda device: "cpu",
    get_device_properties=lambda device: SimpleNamespace(total_memory=2**30),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
)
# Gloo has no PREMUL_SUM.
torch.distributed.fsdp.FSDPModule.set_gradient_divide_factor = lambda *_: None

from torchtitan import train  # noqa: E402


class Trainer(train.Trainer):
    def train_step(self, *arguments):
        super().train_step(*arguments)
        with open("log", "a") as log:
            log.write(f"{time.monotonic()} {os.environ['RANK']} {os.getpid()}\n")


if __name__ == "__main__":
    train.main(Trainer)

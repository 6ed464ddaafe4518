"""The work of every contender: a transformer with steps of about half a second.

Each script takes the number of steps, and notes in the file `steps` when each one ends.
"""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

STEPS, HANG_TIMEOUT = int(sys.argv[1]), timedelta(seconds=float(os.environ["HANG_TIMEOUT"]))
WAITS = bool(os.environ["WAITS"])
WORDS, WIDTH, LAYERS, CONTEXT, BATCH = 1024, 256, 4, *((8, 1) if WAITS else (256, 6))
# A step that waits sleeps ahead of a tiny batch, and then until its time is up.
WAITING_SECONDS, STEP_SECONDS = 0.3, 0.5


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )

    def forward(self, words):
        x, mask = self.words(words), nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x.flatten(0, 1))


def build():
    """The model and its optimizer: sharded by FSDP2, or under DDP if the work is `replicated`."""
    dist.init_process_group("gloo")
    model = Transformer()
    if os.environ["WORK"] == "replicated":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for part in (*model.blocks, model):
            fully_shard(part)
    return model, optimizer_for(model)


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4)


def compute(model, seed):
    """Work out the gradients. The CPU seconds of that show how fast the machine is just now."""
    time.sleep(WAITING_SECONDS * WAITS)
    began, generator = time.thread_time(), torch.Generator().manual_seed(seed)
    words = torch.randint(WORDS, (BATCH, CONTEXT + 1), generator=generator)
    nn.functional.cross_entropy(model(words[:, :-1]), words[:, 1:].flatten()).backward()
    return time.thread_time() - began


def end_step(began):
    time.sleep(max(0.0, began + STEP_SECONDS - time.monotonic()) * WAITS)


def note(step, cpu_seconds):
    with open("steps", "a") as log:
        log.write(f"{time.monotonic()} {cpu_seconds} {step} {os.environ['HOST']} {os.getpid()}\n")


def train(model, optimizer, done=0, after_step=lambda step: None, is_queued=False):
    """What `is_queued` behind a GPU's work runs on the CPU meanwhile. Other saves wait for that."""
    # Only now, so that a slow start is not taken for a hang.
    for group in dist.distributed_c10d._world.pg_map:
        dist.distributed_c10d._set_pg_timeout(HANG_TIMEOUT, group)
    for step in range(done + 1, STEPS + 1):
        began, cpu_seconds = time.monotonic(), compute(model, 2 * step + dist.get_rank())
        optimizer.step()
        optimizer.zero_grad()
        if not is_queued:
            end_step(began)
        after_step(step)
        end_step(began)
        note(step, cpu_seconds)


def hang(*_):
    while True:
        time.sleep(0.1)


signal.signal(signal.SIGUSR2, hang)
torch.set_num_threads(1)

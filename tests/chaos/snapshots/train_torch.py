"""A model with all that makes a restore hard. Its arguments are a style, and a step's seconds."""

import hashlib
import sys

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import meshcoord
from common import Loader, train

# No number of ranks divides the first.
WORDS, WIDTH = 263, 96


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.head.weight = self.words.weight
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.half_width = nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16)
        # Some ranks' shards of it are empty.
        self.scale = nn.Parameter(torch.ones(1))
        self.dropout = nn.Dropout(0.2)

    def forward(self, words):
        x = self.dropout(self.words(words))
        x = x + self.down(self.up(x).relu())
        return self.scale * self.head(x + self.half_width(x.bfloat16()).float())


def parallel(model, style, mesh):
    if style == "ddp":
        return DistributedDataParallel(model, bucket_cap_mb=0.1)
    if "tp" in mesh.mesh_dim_names:
        parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(model.half_width, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"])


def take_step(state):
    sample = torch.Generator().manual_seed(next(state["loader"]))
    words = torch.randint(WORDS, (17,), generator=sample)
    nn.functional.cross_entropy(state["model"](words[:-1]), words[1:]).backward()
    for stepper in ("optimizer", "scheduler"):
        state[stepper].step()
    state["optimizer"].zero_grad()
    return state


def digest(state):
    """Of the whole model and optimizer, however they are sharded."""
    parameters, optimizer = list(state["model"].parameters()), state["optimizer"]
    moments = [m for p in parameters for _, m in sorted(optimizer.state.get(p, {}).items())]
    hashed = hashlib.sha256(repr(state["scheduler"].state_dict()).encode())
    for tensor in (*parameters, *moments):
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        hashed.update(whole.detach().reshape(-1).view(torch.uint8).numpy())
    return hashed.hexdigest()


with meshcoord.init() as session:
    torch.manual_seed(0)
    model = parallel(Model(), sys.argv[1], session.mesh)
    torch.manual_seed(session.coords["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50),
        "loader": Loader(range(session.coords["dp"], 20, session.mesh["dp"].size())),
    }
    train(session, state, take_step, digest)

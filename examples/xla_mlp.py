"""Train a PyTorch/XLA network to predict the next byte of Python's own source, in mode spmd.

meshrun --devices-per-host 4 --mesh dp=2,tp=2 xla_mlp.py
"""

import argparse
import inspect

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
from torch import nn

import meshcoord

CONTEXT, WIDTH, BATCH, STEPS = 4, 128, 256, 100
TEXT = torch.tensor(list(inspect.getsource(argparse).encode()))

with meshcoord.init(mode="spmd") as session:
    torch.manual_seed(0)
    up, head = nn.Linear(CONTEXT * 16, WIDTH), nn.Linear(WIDTH, 256)
    model = nn.Sequential(nn.Embedding(256, 16), nn.Flatten(), up, nn.ReLU(), head)
    model.to(session.device)
    if "tp" in session.coords:
        xs.mark_sharding(up.weight, session.mesh, ("tp", None))
        xs.mark_sharding(head.weight, session.mesh, (None, "tp"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)

    for step in range(STEPS + 1):
        starts = torch.randint(len(TEXT) - CONTEXT, (BATCH, 1))
        text = TEXT[starts + torch.arange(CONTEXT + 1)].to(session.device)
        xs.mark_sharding(text, session.mesh, ("dp", None))
        loss = nn.functional.cross_entropy(model(text[:, :-1]), text[:, -1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        torch_xla.sync()
        if step % 20 == 0 and session.rank == 0:
            print(f"step {step:3}  loss {loss.item():.4f}")

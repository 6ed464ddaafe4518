"""The script that has left snapshots-1/, on two hosts of two ranks. It resumes from there too."""

import pathlib

import torch
from torch.distributed.fsdp import fully_shard

import meshcoord

session = meshcoord.init()
model = torch.nn.Linear(2, 6)
with torch.no_grad():
    model.weight.copy_(torch.arange(12).view(6, 2))
    model.bias.zero_()
fully_shard(model, mesh=session.mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
state = {
    "model": model,
    "optimizer": optimizer,
    "average": torch.zeros(3, dtype=torch.bfloat16),
    "seen": torch.tensor(session.rank),
    "notes": {"best": None, "path": pathlib.PurePosixPath("a/b"), "raw": b"", "sizes": [1]},
}
if kept := session.restore(state):
    weight = model.weight.full_tensor()[5].tolist()
    momentum = optimizer.state[model.bias]["momentum_buffer"].full_tensor()[0].item()
    print("restored", kept.step, weight, momentum, state["average"].tolist(), state["notes"])
else:
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state["average"] += 1.5
    state["notes"] |= {"best": 0.25, "raw": b"\x00\xff", "sizes": [1, 2]}
    session.snapshot(7, state)
    session.barrier()
    raise SystemExit(1)

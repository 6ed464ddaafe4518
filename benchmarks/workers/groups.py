"""Make the world and a group along each axis in one way, use each, and print the time taken."""

import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import meshcoord

AXES = {"dp": 2, "cp": 2, "tp": 4}
WAYS = {"split": {"split": True}, "eager": {"split": False}, "lazy": {"eager": False}}

with meshcoord.init(groups=False) as session:
    session.barrier()
began = time.monotonic()

if sys.argv[1] in WAYS:
    spec = ",".join(f"{axis}={size}" for axis, size in AXES.items())
    mesh = meshcoord.init(mesh=spec, **WAYS[sys.argv[1]]).mesh
else:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", tuple(AXES.values()), mesh_dim_names=tuple(AXES))
made = time.monotonic()
for axis in AXES:
    dist.all_reduce(torch.ones(1), group=mesh.get_group(axis))
print(f"times {began} {made} {time.monotonic()}")
dist.barrier()

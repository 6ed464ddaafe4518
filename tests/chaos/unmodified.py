"""Training on four ranks that knows nothing of meshcoord, with one fault in each generation.

python unmodified.py STYLE. faults.json has [kind, rank, step, slowdown] for each generation.
"""

import ctypes
import itertools
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

RANK, GENERATION = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
KIND, CULPRIT, WHEN, SLOWDOWN = json.loads(Path("faults.json").read_text())[GENERATION]
WORK_SECONDS, ENDLESS = 0.06, 10**6
steps = itertools.count()


def load_batch(seconds=WORK_SECONDS):
    """Each rank calls it once in a step."""
    step = next(steps)
    has_struck = RANK == CULPRIT and step >= WHEN
    if RANK == CULPRIT:
        Path(f"step-{GENERATION}").write_text(f"{step} {time.monotonic()}")
    if os.path.exists(f"end-{GENERATION}"):
        os._exit(1)
    time.sleep(seconds * (SLOWDOWN if has_struck else 1))
    match KIND if has_struck else "":
        case "sleep":
            time.sleep(600)
        case "spin":
            while True:
                sum(range(100))
        case "lock":
            threading.Event().wait()
        case "read":
            os.read(os.pipe()[0], 1)
        case "hold the GIL":
            ctypes.PyDLL(None).read(os.pipe()[0], ctypes.create_string_buffer(1), 1)
        case "suspend":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "mismatch":
            dist.all_to_all_single(torch.ones(4), torch.ones(4))
    return torch.ones(4, 8)


def layers():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))


def loop(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(ENDLESS):
        model(load_batch()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def ddp():
    """With buffers, which it broadcasts in every forward pass."""
    loop(nn.parallel.DistributedDataParallel(layers().append(nn.BatchNorm1d(8))))


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    model, mesh = layers(), init_device_mesh("cpu", (4,), mesh_dim_names=["shard"])
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    loop(model)


def tensor_parallel():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=["dp", "tp"])
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    loop(fully_shard(parallel.parallelize_module(layers(), mesh["tp"], plan), mesh=mesh["dp"]))


def pipeline():
    """Two pipelines of two stages, of which the second has twice the work."""
    from torch.distributed import pipelining

    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=["dp", "pp"]), layers()
    index = mesh.get_local_rank("pp")
    stage = pipelining.PipelineStage(
        model, index, 2, torch.device("cpu"), group=mesh.get_group("pp")
    )
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(ENDLESS):
        batch = load_batch(WORK_SECONDS * (1 + index))
        schedule.step(target=batch) if index else schedule.step(batch)
        dist.all_reduce(model[0].weight.grad, group=mesh.get_group("dp"))
        optimizer.step()
        optimizer.zero_grad()


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        return {"x": load_batch()}


def trainer():
    from transformers import Trainer, TrainingArguments

    class Model(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    on_cpu = {"use_cpu": True, "ddp_backend": "gloo", "per_device_train_batch_size": 1}
    Trainer(
        Model(8, 8), TrainingArguments("out", **quiet, **on_cpu), train_dataset=Batches()
    ).train()


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = layers()

        def training_step(self, batch):
            return self.layers(batch["x"]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-4)

    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    sizes = {"devices": devices, "num_nodes": 4 // devices, "max_epochs": 1}
    fit = lightning.Trainer(accelerator="cpu", strategy="ddp", barebones=True, **sizes).fit
    fit(Model(), torch.utils.data.DataLoader(Batches()))


if sys.argv[1] not in ("trainer", "lightning"):
    dist.init_process_group("gloo")
globals()[sys.argv[1]]()

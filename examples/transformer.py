"""Train a small byte-level transformer on Python's own source, with FSDP2 x tensor parallelism.

    meshrun --nproc-per-node 4 --mesh dp=2,tp=2 --max-restarts 3 transformer.py --checkpoints ckpt

Run as plain `python transformer.py`, it trains the same model in one process, to the same losses.
"""

import argparse
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import meshcoord

WIDTH, HEAD_WIDTH, LAYERS, CONTEXT, BATCH = 64, 16, 2, 64, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.norm1(x)
        # Under tensor parallelism a rank has only some of the heads, hence the -1.
        q, k, v = (
            linear(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for linear in (self.q, self.k, self.v)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, text):
        x = self.bytes(text) + self.positions(torch.arange(CONTEXT, device=text.device))
        return self.head(self.norm(self.blocks(x)).flatten(0, 1))


def parallelize(model, mesh):
    for block in model.blocks:
        if "tp" in mesh.mesh_dim_names:
            columns = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
            rows = {name: RowwiseParallel() for name in ("out", "down")}
            parallelize_module(block, mesh["tp"], columns | rows)
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])


def read_corpus():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    return torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)


def batch_for(step, corpus, session):
    """The whole batch depends on the step alone, so neither a restart nor the mesh changes it."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(corpus) - CONTEXT - 1, (BATCH, 1), generator=generator)
    share = starts.chunk(session.mesh["dp"].size())[session.coords["dp"]]
    text = corpus[share + torch.arange(CONTEXT + 1)].long().to(session.device)
    return text[:, :-1], text[:, 1:]


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(folder, step, model, optimizer, session):
    # A host that was cut off may still be writing, so each generation has a draft of its own.
    draft = folder / f"draft-{step}-generation-{session.generation}"
    dcp.save(state_of(model, optimizer), checkpoint_id=draft)
    if session.rank == 0:
        draft.rename(folder / f"step-{step:06}")


def resume(folder, model, optimizer):
    """Load the newest checkpoint, and return its step."""
    if not (newest := max(folder.glob("step-*"), default=None)):
        return 0
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=newest)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return int(newest.name.removeprefix("step-"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--checkpoints", type=Path, help="a folder that every host can reach")
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--snapshots", action="store_true", help="keep every step in memory")
    parser.add_argument("--log-every", type=int, default=5)
    args = parser.parse_args()

    with meshcoord.init() as session:
        torch.manual_seed(0)
        model = Transformer().to(session.device)
        if session.world_size > 1:
            parallelize(model, session.mesh)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
        corpus = read_corpus()

        state = {"model": model, "optimizer": optimizer}
        if args.snapshots and (kept := session.restore(state)):
            done = kept.step
        else:
            done = resume(args.checkpoints, model, optimizer) if args.checkpoints else 0
        if done and session.rank == 0:
            print(f"resumed from step {done}")
        for step in range(done + 1, args.steps + 1):
            text, following = batch_for(step, corpus, session)
            loss = functional.cross_entropy(model(text), following.flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

            if step % args.log_every == 0:
                total = loss.detach()
                dist.all_reduce(total, group=session.group("dp"))
                if session.rank == 0:
                    print(f"step {step:3}  loss {total.item() / session.mesh['dp'].size():.4f}")
            if args.snapshots:
                session.snapshot(step, state)
            session.step(step)
            if args.checkpoints and (session.should_stop or step % args.save_every == 0):
                save(args.checkpoints, step, model, optimizer, session)
            if session.should_stop:
                break


if __name__ == "__main__":
    main()

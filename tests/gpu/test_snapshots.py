"""Snapshots of state on the device."""

import pytest

from tests.gpu.jobs import DEVICE
from tests.support.harness import needs_jax

pytestmark = pytest.mark.gpu

TORCH = """
    import os, time, cues, meshcoord, torch
    from torch.distributed.fsdp import fully_shard
    from meshcoord._runtimes.torch import cuda_copies

    def seconds(work):
        torch.cuda.is_available() and torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    s = meshcoord.init()
    torch.manual_seed(0)
    layers = (torch.nn.Linear(2048, 2049), torch.nn.Dropout(), torch.nn.Linear(2049, 1))
    model = fully_shard(torch.nn.Sequential(*layers).to(s.device), mesh=s.mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    kept = s.restore(state)
    for step in range(kept.step + 1 if kept else 1, 9):
        (loss := model(torch.randn(8, 2048, device=s.device)).square().mean()).backward()
        optimizer.step(), optimizer.zero_grad()
        # With no wait for the device: snapshot() must see to that.
        if s.generation == 0 and step <= 5:
            s.snapshot(step, state)
        cues.tell(generation=s.generation, step=step, loss=loss.item())
    s.barrier()
    if s.generation == 0:
        os._exit(1)

    big = torch.ones(2**26, device=s.device)
    bare = torch.empty(2**26, pin_memory=big.is_cuda).zero_()
    ours = min(seconds(lambda: s.snapshot(step, {"big": big})) for step in range(10, 18))
    theirs = min(seconds(lambda: bare.copy_(big)) for _ in range(5))
    cues.tell(ratio=ours / theirs, pinned=list(cuda_copies._pinned.values()))
"""
JAX = """
    import os, cues, jax, jax.numpy as jnp, meshcoord
    from jax.sharding import NamedSharding, PartitionSpec

    s = meshcoord.init()
    sharded = NamedSharding(s.mesh, PartitionSpec("dp"))
    state = jax.jit(lambda: jnp.arange(2**20) * (1 - s.generation), out_shardings=sharded)()
    if kept := s.restore(state):
        cues.tell(last=int(kept.state.addressable_shards[0].data[-1]))
    else:
        s.snapshot(1, state)
        s.barrier()
        os._exit(1)
"""


def test_fsdp_repeats_its_steps_exactly_from_a_snapshot(jobs, record_property):
    told = jobs.run(TORCH, "--max-restarts", 1)
    losses = [
        {
            (t["rank"], t["step"]): t["loss"]
            for t in told
            if t.get("generation") == n and t["step"] > 5
        }
        for n in (0, 1)
    ]
    assert losses[0] == losses[1]
    assert sum(t.get("generation") == 1 for t in told) == 2 * 3
    last = told[-1]
    assert set(last["pinned"]) == ({True} if DEVICE == "cuda" else set())
    record_property("snapshot() against a bare copy of 256 MiB", f"{last['ratio']:.2f}x")


@needs_jax
def test_jaxs_shards_come_back_from_a_snapshot(jobs):
    assert [t["last"] for t in jobs.run(JAX, "--max-restarts", 1)] == [2**19 - 1, 2**20 - 1]

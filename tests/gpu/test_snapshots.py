"""Snapshots of state on the device."""

import pytest

from tests.gpu.jobs import DEVICE, needs_gpu
from tests.support.harness import needs_jax

pytestmark = pytest.mark.gpu

TORCH = """
    import os, time, cues, meshcoord, torch
    from torch.distributed.fsdp import fully_shard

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
            s.snapshot(step, state, wait=WAIT)
        cues.tell(generation=s.generation, step=step, loss=loss.item())
    s.barrier()
    if s.generation == 0:
        os._exit(1)

    big = torch.ones(2**26, device=s.device)
    bare = torch.empty(2**26, pin_memory=big.is_cuda).zero_()
    ours = min(seconds(lambda: s.snapshot(step, {"big": big})) for step in range(10, 18))
    theirs = min(seconds(lambda: bare.copy_(big)) for _ in range(5))
    mapped = s._snapshots._writer._mappings._mapped.values()
    cues.tell(ratio=ours / theirs, pinned=[bool(each.unpin) for each in mapped])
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


@pytest.mark.parametrize("wait", [True, False])
def test_fsdp_repeats_its_steps_exactly_from_a_snapshot(jobs, record_property, wait):
    told = jobs.run(TORCH.replace("WAIT", str(wait)), "--max-restarts", 1)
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
    assert set(last["pinned"]) == {DEVICE == "cuda"}
    record_property("snapshot() against a bare copy of 256 MiB", f"{last['ratio']:.2f}x")


@needs_jax
def test_jaxs_shards_come_back_from_a_snapshot(jobs):
    assert [t["last"] for t in jobs.run(JAX, "--max-restarts", 1)] == [2**19 - 1, 2**20 - 1]


def test_a_tensor_and_its_negative_have_different_fingerprints(jobs):
    script = """
        import cues, meshcoord, torch
        from meshcoord._snapshots.torch import tensors

        x = torch.rand(2**22, dtype=torch.float64, device=meshcoord.init().device)
        cues.tell(prints=tensors.fingerprints([x, x.clone(), -x]))
    """
    for first, same, negative in (told["prints"] for told in jobs.run(script)):
        assert first == same != negative


def test_a_snapshot_with_nan_on_the_device_isnt_restored(jobs):
    script = """
        import cues, meshcoord, torch

        s = meshcoord.init()
        state = {"model": torch.nn.Linear(999, 999, device=s.device, dtype=torch.bfloat16)}
        s.snapshot(1, state)
        state["model"].weight.data[500, 500] = torch.nan if s.rank else 0
        s.snapshot(2, state)
        cues.tell(step=s.restore(state).step)
    """
    assert [told["step"] for told in jobs.run(script)] == [1, 1]


def test_a_captured_step_reads_the_restored_learning_rate_and_moments(jobs):
    script = """
        import cues, meshcoord, torch

        s = meshcoord.init()
        weight, rate = torch.ones(4, device=s.device), torch.tensor(0.5, device=s.device)
        weight.requires_grad_().grad = torch.ones_like(weight)
        optimizer = torch.optim.Adam([weight], rate, capturable=weight.is_cuda, foreach=False)
        step = optimizer.step
        step()
        if weight.is_cuda:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            step = graph.replay
        s.snapshot(1, state := {"weight": weight, "optimizer": optimizer})
        step()
        expected = weight.tolist()
        rate.fill_(9), weight.grad.fill_(-5), step(), weight.grad.fill_(1)
        s.restore(state)
        step()
        cues.tell(is_equal=weight.tolist() == expected, rate=rate.item())
    """
    assert [(told["is_equal"], told["rate"]) for told in jobs.run(script)] == [(True, 0.5)] * 2


@needs_gpu
def test_the_step_behind_an_aborted_collective_is_never_restored(jobs):
    """In mode 2, NCCL's watchdog aborts the collective and lets the process live."""
    script = """
        import os, cues, meshcoord, torch

        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
        os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "1000"  # It sleeps four times this.
        s = meshcoord.init(timeout=10)
        state = {"sum": torch.ones(2**20, device=s.device)}
        if kept := s.restore(state):
            cues.tell(step=kept.step)
        else:
            torch.distributed.all_reduce(state["sum"])
            s.snapshot(1, state)
            if s.rank == 0:
                torch.distributed.all_reduce(state["sum"])
            s.snapshot(2, state)
            s.barrier(timeout=120)
            os._exit(1)
    """
    assert [told["step"] for told in jobs.run(script, "--max-restarts", 1)] == [1, 1]


def test_a_weight_that_changes_during_an_overlapped_copy_is_never_restored_torn(jobs):
    script = """
        import cues, meshcoord, torch

        s = meshcoord.init()
        model = torch.nn.Linear(4096, 4096, device=s.device)
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        s.restore(state)
        for step in (1, 2):
            torch.nn.init.constant_(model.weight, step)
            s._snapshots.take(step, state, wait=step == 1, is_promised=model.weight.is_cuda)
        torch.nn.init.constant_(model.weight, 9)
        cues.tell(step=s.restore(state).step, values=model.weight.unique().tolist())
    """
    for told in jobs.run(script):
        assert told["values"] == [told["step"]]


@needs_gpu
def test_a_graph_is_captured_right_after_an_overlapped_snapshot(jobs):
    script = """
        import time, cues, meshcoord, torch

        s = meshcoord.init()
        model, total = torch.nn.Linear(2**14, 2**14, device=s.device), torch.zeros(1).cuda()
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        s.restore(state)
        for step in (1, 2, 3):
            s._snapshots.take(step, state, wait=step == 1, is_promised=True)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                total.add_(1), time.sleep(2)
            graph.replay()
        cues.tell(total=total.item(), step=s.restore(state).step)
    """
    assert [(told["total"], told["step"]) for told in jobs.run(script)] == [(3, 3)] * 2

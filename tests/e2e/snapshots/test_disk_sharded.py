"""Sharded training in torch and JAX goes on from disk, on the same mesh and on another."""

import signal

import numpy
import pytest

import meshcoord
from tests.support.harness import needs_jax

pytestmark = pytest.mark.faults

# Their updates depend on the step alone, and so are the same on any number of ranks.
TORCH = """
    import os, time, cues, meshcoord, torch
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import distribute_tensor

    session = meshcoord.init()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3).bfloat16())
    for layer in (*model, model):
        fully_shard(layer, mesh=session.mesh)
    state = {"model": model, "optimizer": (optimizer := torch.optim.AdamW(model.parameters()))}
    kept = session.restore(state)
    cues.tell(start=kept and kept.step)
    for step in range(kept.step + 1 if kept else 1, 31):
        torch.manual_seed(step)
        for each in model.parameters():
            gradient = torch.randint(9, each.shape).to(each.dtype)
            each.grad = distribute_tensor(gradient, session.mesh, each.placements)
        optimizer.step()
        session.snapshot(step, state)
        weight = model[0].weight.full_tensor().tolist()
        cues.tell(step=step, weight=weight)
        if os.path.exists(f"stop-{step}"):
            time.sleep(600)
"""
JAX = """
    import os, time, cues, jax, meshcoord, numpy
    from jax.sharding import NamedSharding, PartitionSpec

    session = meshcoord.init()
    sharded, whole = (NamedSharding(session.mesh, PartitionSpec(*axes)) for axes in (["dp"], []))
    ones = lambda: (jax.numpy.ones((12, 5)), jax.numpy.ones(3, "bfloat16"))
    make = jax.jit(ones, out_shardings=(sharded, whole))
    state = {"model": [dict(zip(("weight", "bias"), make()))], "key": jax.random.key(0)}
    kept = session.restore(state)
    state = kept.state if kept else state
    cues.tell(start=kept and kept.step)
    for step in range(kept.step + 1 if kept else 1, 31):
        state["key"], key = jax.random.split(state["key"])
        state["model"][0]["weight"] += numpy.asarray(jax.random.randint(key, (12, 5), 0, 9))
        session.snapshot(step, state)
        weight = jax.jit(lambda w: w, out_shardings=whole)(state["model"][0]["weight"]).tolist()
        cues.tell(step=step, weight=weight)
        if os.path.exists(f"stop-{step}"):
            time.sleep(600)
"""


def weights(agent):
    return {facts["step"]: facts["weight"] for facts in agent.facts if "step" in facts}


@pytest.mark.parametrize(
    "script",
    [TORCH, pytest.param(JAX, marks=[needs_jax, pytest.mark.long])],
    ids=["torch", "jax"],
)
def test_it_goes_on_bit_for_bit_on_fewer_hosts_and_loads_whole_with_no_agent(lab, script):
    command = ("--snapshot-dir", "kept", lab.script(script))
    expected = weights(lab.meshrun(command[-1]).exits(0))

    lab.serve()
    lab.cue("stop-12")
    agents = [lab.agent(host, *command, nnodes=3) for host in "abc"]
    for agent in agents:
        agent.wait_for('"step": 12,')
    for agent in agents:
        agent.signal_all(signal.SIGTERM)
    for agent in agents:
        agent.exits(143)

    kept = meshcoord.load_snapshot(lab.folder / "kept")
    assert (kept.step, numpy.asarray(kept.state["model.0.weight"]).tolist()) == (12, expected[12])
    assert any("bfloat16" in str(each.dtype) for each in kept.state["model"].values())

    for agent in lab.agents(*command):
        assert agent.exits(0).facts[0]["start"] == 12
        assert weights(agent) == {step: expected[step] for step in range(13, 31)}

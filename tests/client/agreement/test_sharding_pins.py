"""`pin_sharding()`, with shardings that are chosen at random on purpose."""

import json

import pytest

from tests.support.harness import needs_jax

RANDOM_JAX = """
    import os, random, sys, cues, jax, meshcoord, numpy
    from jax.sharding import NamedSharding, PartitionSpec as P

    s = meshcoord.init()
    specs = [P(), P("dp"), P(None, "dp"), P("dp", "tp"), P("tp", "dp"), P(("dp", "tp"))]
    whole = numpy.arange(16.0).reshape(4, 4)
    chance = random.Random(f"{sys.argv[1]} {s.generation}")

    def anyhow():
        sharding = NamedSharding(s.mesh, chance.choice(specs))
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

    def show(state):
        return str(jax.tree.map(lambda x: str(x.sharding.spec), state))

    state = {"weights": [anyhow() for _ in range(4)], "late": whole}
    chosen = show(state["weights"])
    state = s.pin_sharding(state, path="pins/sharding.json")
    if state["late"] is whole:  # Nothing is pinned for it yet, so the first step chooses.
        state["late"] = anyhow()
    state = s.pin_sharding(state, path="pins/sharding.json")
    for leaf in jax.tree.leaves(state):
        assert all((part.data == whole[part.index]).all() for part in leaf.addressable_shards)
    cues.tell(chosen=chosen, pinned=show(state))
    s.barrier()
    if sys.argv[1] == "0" and s.generation == 0:
        s.rank or os.remove("pins/sharding.json")
        s.restart()
"""


@needs_jax
@pytest.mark.faults
@pytest.mark.long
def test_a_random_jax_sharding_comes_out_the_same_in_five_runs_and_after_a_restart(lab):
    script = lab.script(RANDOM_JAX)
    lab.serve()
    facts = []
    for run in range(5):
        for agent in lab.agents("--devices-per-host", 2, "--mesh", "dp=2,tp=2", script, run):
            facts += agent.exits(0).facts
    assert len(facts) == 12
    assert len({told["chosen"] for told in facts}) == 6
    assert len({told["pinned"] for told in facts}) == 1

    lab.meshrun("--devices-per-host", 4, "--mesh", "dp=4,tp=1", script, 9).exits(0)
    assert list(json.loads((lab.folder / "pins/sharding.json").read_text())["pins"]) == [
        "state, mesh dp=2,tp=2, spmd",
        "state, mesh dp=4,tp=1, spmd",
    ]


@needs_jax
def test_a_large_tree_can_be_pinned_and_what_cannot_be_is_said(lab):
    script = lab.script("""
        import cues, jax, meshcoord
        from jax.sharding import NamedSharding, PartitionSpec

        s = meshcoord.init()
        s.agree("key", jax.random.key(0))
        bare = jax.ShapeDtypeStruct((4,), "float32")
        spread = bare.update(sharding=NamedSharding(s.mesh, PartitionSpec("dp")))
        s.pin_sharding({f"layers.{n}.weight": spread for n in range(20_000)})
        [restored] = s.pin_sharding({"layers.7.weight": bare}).values()
        cues.tell(spec=list(restored.sharding.spec))
        s.pin_sharding({"module.layers.7.weight": bare})
        s.pin_sharding(object())
    """)
    agent = lab.meshrun("--devices-per-host", 2, script).exits(1)
    assert agent.facts[0]["spec"] == ["dp"]
    assert "no tensor has a name that is pinned" in agent.err
    assert "found no tensor in this object" in agent.err


@pytest.mark.torch
def test_dtensor_placements_are_verified_and_a_bad_file_is_left_alone(lab):
    lab.write("newer.json", '{"format": 2}')
    lab.write("other.json", "[1]")
    script = lab.script("""
        import cues, meshcoord, torch
        from torch.distributed.tensor import Shard, distribute_tensor

        with meshcoord.init() as s:
            for dim, size, path in [(0, 4, None), (0, 4, None), (1, 4, None), (0, 6, None),
                                    (0, 4, "newer.json"), (0, 4, "other.json")]:
                model = torch.nn.Sequential(torch.nn.Linear(4, 4))
                weight = distribute_tensor(torch.ones(size, 4), s.mesh, [Shard(dim)])
                model[0].weight = torch.nn.Parameter(weight)
                try:
                    cues.tell(result=s.pin_sharding(model, path) is model)
                except meshcoord.Error as error:
                    cues.tell(result=str(error))
    """)
    results = [told["result"] for told in lab.meshrun("--nproc-per-node", 2, script).exits(0).facts]
    for first, again, moved, resized, newer, other in (results[:6], results[6:]):
        assert first is again is True
        assert "0.weight is pinned as ['dp=2: Shard(0)'], but is ['dp=2: Shard(1)']" in moved
        assert "0.weight has shape [6, 4]" in resized
        assert "has format 2" in newer
        assert "is not a file of pinned shardings" in other
    assert (lab.folder / "other.json").read_text() == "[1]"


@pytest.mark.xla
def test_a_random_xla_sharding_comes_out_the_same_in_five_runs(lab):
    script = lab.script("""
        import random, sys, cues, meshcoord, torch, torch_xla, torch_xla.distributed.spmd as xs

        s = meshcoord.init()
        specs = [("dp", None), (None, "dp"), ("tp", None), ("dp", "tp"), ("tp", "dp"), (None, None)]
        chance = random.Random(sys.argv[1])
        whole = torch.arange(16.0).reshape(4, 4)
        model = torch.nn.ParameterList([whole.clone() for _ in range(7)]).to(s.device)
        for weight in list(model)[:6]:
            xs.mark_sharding(weight, s.mesh, chance.choice(specs))

        def show():
            return str([torch_xla._XLAC._get_xla_sharding_spec(weight) for weight in model])

        chosen = show()
        s.pin_sharding(model, path="sharding.json")
        if sys.argv[1] == "0":
            xs.mark_sharding(model[6], s.mesh, ("tp", "dp"))
        s.pin_sharding(model, path="sharding.json")
        cues.tell(chosen=chosen, pinned=show())
        sum(weight.square().sum() for weight in model).backward()
        assert all(torch.equal(weight.grad.cpu(), 2 * whole) for weight in model)
    """)
    flags = ("--devices-per-host", 4, "--mesh", "dp=2,tp=2")
    facts = [lab.meshrun(*flags, script, run).exits(0).facts[0] for run in range(5)]
    assert len({told["chosen"] for told in facts}) == 5
    assert len({told["pinned"] for told in facts}) == 1

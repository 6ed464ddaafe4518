"""What a state may hold, and what comes back of it."""

import pytest

from tests.support.harness import needs_jax


def test_plain_data_and_generators_come_back_with_their_types(lab):
    script = lab.script("""
        import collections, io, random, numpy, meshcoord

        Pair = collections.namedtuple("Pair", "one other")

        def state_of(n):
            return {
                "scalars": [None, True, 2**80 + n, -0.0, float("nan"), 1j * n, "é\\ud800" * n],
                "keys": {0: n, "0": -n, (1, ("a", None)): [n]},
                "counter": collections.Counter({3: n}),
                "deque": collections.deque([n], maxlen=4),
                "pair": Pair(n, (b"x" * n, bytearray(n))),
                "sets": [{n, 4.5}, frozenset([n])],
                "arrays": [numpy.full((3, 2), n, ">i2").T, numpy.float32(n), numpy.zeros((0, 2))],
                "growing": [[k] for k in range(n)],
            }

        def draws():
            return random.gauss(0, 1), numpy.random.randn()

        session, state = meshcoord.init(groups=False), state_of(0) | {"file": io.BytesIO()}
        assert session.restore(state) is None
        draws()
        session.snapshot(7, state_of(3) | {"file": io.BytesIO(b"abc")})
        session.snapshot(7, object())
        expected = draws()

        kept = session.restore(state)
        assert (kept.step, kept.state is state, draws()) == (7, True, expected)
        assert state.pop("file").getvalue() == b"abc"
        assert repr(state) == repr(state_of(3)), state
    """)
    lab.meshrun(script).exits(0)


def test_with_no_agent_nothing_is_kept(lab):
    script = "s = meshcoord.init(groups=False); s.snapshot(1, {'a': 1}); print(s.restore({}))"
    assert lab.python("-c", f"import meshcoord; {script}").exits(0).out == "None\n"


@pytest.mark.parametrize(
    ("hosts", "each", "warning"),
    [("a", 2, r"don't call snapshot\(\): rank 1"), ("ab", 1, r"called snapshot\(\) on b")],
)
def test_a_script_that_snapshots_on_rank_0_alone_is_told(lab, hosts, each, warning):
    script = lab.script("""
        import cues, meshcoord
        session = meshcoord.init(groups=False)
        session.restore({})
        for step in range(6 if session.rank == 0 else 0):
            session.snapshot(step, {})
        cues.wait("end")
    """)
    lab.serve()
    agents = [
        lab.agent(host, "--nproc-per-node", each, script, nnodes=len(hosts)) for host in hosts
    ]
    agents[0].wait_for(warning)


@pytest.mark.torch
def test_fsdp1_is_refused_at_the_first_call_and_spends_no_restart(lab):
    script = lab.script("""
        import meshcoord, torch
        from torch.distributed.fsdp import FullyShardedDataParallel

        session = meshcoord.init()
        model = FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=session.device)
        session.restore({"model": torch.nn.Sequential(model)})
    """)
    agent = lab.meshrun("--max-restarts", 9, script).exits(1)
    assert "can't keep model, which is sharded by FSDP1" in agent.err
    assert "It was not restarted" in agent.err


def test_only_a_mismatch_itself_ends_a_job_that_has_restarts_left(lab):
    script = lab.script("""
        import meshcoord
        if (generation := meshcoord.init(groups=False).generation) == 0:
            raise ValueError("this isn't a SnapshotMismatch")
        try:
            raise meshcoord.SnapshotMismatch("it doesn't fit")
        except meshcoord.SnapshotMismatch as error:
            raise ValueError("the script's own") from (error if generation == 2 else None)
    """)
    agent = lab.meshrun("--max-restarts", 9, script).exits(1)
    assert ("generation 1 failed" in agent.err, "generation 3" in agent.err) == (True, False)


@pytest.mark.torch
def test_torchs_awkward_tensors_come_back_and_a_misfit_ends_the_job(lab):
    script = lab.script("""
        import os, meshcoord, pytest, torch

        def made(seed, width=3):
            torch.manual_seed(seed)
            model = torch.nn.Sequential(torch.nn.Conv2d(2, width, 2), torch.nn.BatchNorm2d(width))
            model.to(torch.bfloat16, memory_format=torch.channels_last)
            z = torch.randn(2, dtype=torch.cfloat)
            # Pairs of these are the same memory, with other values.
            odd = [torch.randn(4, 3).T, z, z.conj(), z.imag, z.conj().imag]
            return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "odd": odd}

        def tensors(state):
            moments = [t for s in state["optimizer"].state.values() for t in s.values()]
            every = (*state["model"].state_dict().values(), *moments, *state["odd"])
            return [(t.dtype, t.tolist()) for t in every]

        session = meshcoord.init()
        if session.generation:
            session.restore(made(0, width=4))
        old, new = made(1), made(2)
        old["model"](torch.randn(2, 2, 4, 4).bfloat16()).square().sum().backward()
        old["optimizer"].step()
        next(iter(old["optimizer"].state.values()))["master"] = torch.rand(3)
        session.snapshot(1, old)
        drawn, weight = torch.rand(1), new["model"][0].weight
        session.restore(new)
        assert (tensors(new), torch.rand(1)) == (tensors(old), drawn)
        assert new["model"][0].weight is weight

        with pytest.raises(meshcoord.SnapshotMismatch, match="is SGD in the script, but Adam"):
            session.restore(new | {"optimizer": torch.optim.SGD(new["model"].parameters())})
        new["model"][0], new["odd"][0] = torch.nn.LazyConv2d(3, 2), torch.zeros(1).expand(3, 4)
        session.restore(new | {"optimizer": new["optimizer"].state_dict()})
        assert new["model"][0].weight.equal(old["model"][0].weight.float())
        assert new["odd"][0].equal(old["odd"][0])

        print("all came back")
        os._exit(1)
    """)
    agent = lab.meshrun("--max-restarts", 9, script).exits(1)
    assert agent.out.count("all came back") == 1, agent
    assert "model.0.weight is bfloat16 [4, 2, 2, 2] in the script's state, but" in agent.err
    assert "optimizer is an optimizer's state dict, so restore() can't reach" in agent.err
    assert "generation 2" not in agent.err


@needs_jax
def test_jaxs_pytrees_come_back_into_arrays_or_their_shapes(lab):
    script = lab.script("""
        import jax, jax.numpy as jnp, meshcoord, optax, pytest
        from flax import nnx
        from jax.sharding import NamedSharding, PartitionSpec as P

        def made(seed, spec):
            rngs, matrix = nnx.Rngs(seed), jnp.arange(8.0).reshape(2, 4) + seed
            model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
            return {
                "model": nnx.state(model),
                "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param),
                "sharded": jax.device_put(matrix, NamedSharding(session.mesh, spec)),
                "weak": jnp.asarray(seed + 0.5),
            }

        def shown(tree):
            return [(repr(leaf), jax.typeof(leaf).weak_type) for leaf in jax.tree.leaves(tree)]

        session = meshcoord.init()
        old, new = made(1, P("dp")), made(2, P(None, "dp"))
        before = shown(new)
        session.snapshot(1, old)
        kept = session.restore(new)
        assert (shown(kept.state), shown(new)) == (shown(old), before)
        assert kept.state["sharded"].sharding == new["sharded"].sharding
        assert shown(session.restore(jax.eval_shape(lambda: new)).state) == shown(old)
        with pytest.raises(meshcoord.SnapshotMismatch, match="extra is in the script's state"):
            session.restore(new | {"extra": jnp.ones(2)})
        session.snapshot(2, old | {"sharded": old["sharded"] * jnp.nan})
        assert session.restore(new).step == 1
    """)
    lab.meshrun("--devices-per-host", 2, script).exits(0)

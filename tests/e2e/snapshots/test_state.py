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
                "sets": [{n, "a"}, frozenset([n])],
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


def test_ranks_pass_another_barrier_only_if_one_has_something_to_say(lab):
    script = lab.script("""
        import numpy, meshcoord
        from meshcoord._agreement.agreement import Agreement

        session, gather, passed = meshcoord.init(groups=False), Agreement.gather, []
        Agreement.gather = lambda self, name, data: passed.append(name) or gather(self, name, data)
        session.snapshot(1, {"count": 1})
        assert session.restore({"count": 0}).state == {"count": 1}
        assert passed == ["restore(): steps"], passed

        try:
            session.restore({"count": 0} | ({"new": numpy.ones(1)} if session.rank else {}))
        except meshcoord.SnapshotMismatch as error:
            print(error)
        assert passed[1:] == ["restore(): steps", "restore(): why"], passed
    """)
    assert lab.meshrun("--nproc-per-node=2", script).exits(0).out.count("new is in the") == 2


def test_what_cant_be_kept_is_named(lab):
    script = lab.script("""
        import pathlib, numpy, meshcoord

        session, loop = meshcoord.init(groups=False), []
        loop.append(loop)
        for step, state in [
            (1, {"config": {"folders": [pathlib.Path()]}}),
            (1, {"table": {len: 1}}),
            (1, {"objects": numpy.array([print])}),
            (1, {"loop": loop}),
            (1.5, {}),
        ]:
            try:
                session.snapshot(step, state)
            except meshcoord.UsageError as error:
                print(error)
    """)
    said = lab.meshrun(script).exits(0).out.splitlines()
    assert [line.partition(". ")[0] for line in said] == [
        "snapshot() can't keep config.folders.0, which is a PosixPath",
        "snapshot() can't keep table, which has a key that is a builtin_function_or_method.",
        "snapshot() can't keep objects, which is a numpy array of dtype object.",
        "snapshot() can't keep loop.0.0, which is nested over 64 deep, or contains itself.",
        "snapshot() takes the step first, as a whole number, not 1.5.",
    ]


def test_with_no_agent_nothing_is_kept(lab):
    script = "s = meshcoord.init(groups=False); s.snapshot(1, {'a': 1}); print(s.restore({}))"
    assert lab.python("-c", f"import meshcoord; {script}").exits(0).out == "None\n"


def test_ranks_that_snapshot_at_different_steps_restore_nothing_and_are_told(lab):
    script = lab.script("""
        import cues, meshcoord
        session = meshcoord.init(groups=False)
        session.snapshot(session.rank, {})
        cues.tell(kept=session.restore({}))
    """)
    agent = lab.meshrun("--nproc-per-node", 2, script).exits(0)
    assert [told["kept"] for told in agent.facts] == [None, None]
    assert "ranks call snapshot() at different steps" in agent.err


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
def test_a_model_that_is_split_by_hand_follows_its_axis_and_is_never_mixed_up(lab):
    script = lab.script("""
        import cues, meshcoord, torch
        from torch import nn

        session = meshcoord.init(groups=False)
        stage = session.coords["pp"]
        names = [["a"], ["b", "c"]][stage] if session.generation < 2 else ["a", "b", "c"]
        layers = nn.ParameterDict({name: torch.zeros(2) for name in names})
        state = {"stage": layers, "adam": torch.optim.Adam(layers.values())}
        state["same name"] = nn.BatchNorm1d(1)
        if kept := session.restore(state):
            moments = state["adam"].state
            cues.tell(
                generation=session.generation,
                weights={name: round(p[0].item(), 4) for name, p in layers.items()},
                moments=[round(moments[p]["exp_avg"][0].item(), 4) for p in moments],
                norm=[state["same name"].bias.item(), state["same name"].running_mean.item()],
                left=kept.left,
            )
        else:
            for name, layer in layers.items():
                layer.grad = torch.full((2,), 10.0 * (1 + "abc".index(name)))
            state["adam"].step()
            state["same name"].bias.data += 5 + stage
            state["same name"].running_mean += 1 + session.rank
            session.snapshot(1, state)
        if session.generation < 2:
            session.restart(mesh=["ep=2,pp=2", "dp=4,pp=1"][session.generation])
    """)
    facts = lab.meshrun("--nproc-per-node", 4, "--mesh", "dp=2,pp=2", script).exits(0).facts
    kept_stages = [(f["moments"], f["norm"]) for f in facts if f["generation"] == 1]
    assert kept_stages == [([1], [5, 1]), ([2, 3], [6, 2])] * 2
    merged = facts[-1]
    assert (merged["weights"], merged["moments"]) == (dict.fromkeys("abc", -0.001), [])
    assert {"adam.state.0.exp_avg", "same name.bias"} <= set(merged["left"])


@pytest.mark.torch
def test_torchs_awkward_tensors_come_back_and_a_misfit_ends_the_job(lab):
    script = lab.script("""
        import os, meshcoord, pytest, torch
        from meshcoord._runtimes.torch.cuda_copies import sums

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

        words = torch.arange(5000)
        swapped = torch.cat([words[:2].flip(0), words[2:]])
        assert not sums(words.view(torch.uint8)).equal(sums(swapped.view(torch.uint8)))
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
    """)
    lab.meshrun("--devices-per-host", 2, script).exits(0)

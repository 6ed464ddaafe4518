"""Eager, split and lazy groups on real Gloo, told apart by sockets and by who had to call."""

import pytest

pytestmark = pytest.mark.torch

PRELUDE = """
        import os, cues, meshcoord, psutil, torch, torch.distributed as dist

        def sockets():
            '''How many listen, and how many are connected to a peer.'''
            store = int(os.environ["MASTER_PORT"])
            ours = [c for c in psutil.Process().net_connections() if store not in c.raddr[1:]]
            return [sum(c.status == status for c in ours) for status in ("LISTEN", "ESTABLISHED")]

        def total(group):
            dist.all_reduce(rank := torch.tensor(dist.get_rank()), group=group)
            return rank.item()

        def attempt(call):
            try:
                call()
            except meshcoord.Error as error:
                cues.tell(error=f"{type(error).__name__}: {error}")
"""


def run(lab, body, *flags, workers=4):
    return (
        lab.meshrun("--nproc-per-node", workers, *flags, lab.script(PRELUDE + body)).exits(0).facts
    )


# A split group shares the world's listener. In dp=2,tp=2 a rank has 3 + 1 + 1 peers.
@pytest.mark.parametrize(
    ("flags", "arguments", "listening", "connected"),
    [
        ("", "", 1, 5),
        ("--no-split", "", 3, 5),
        ("--lazy", "", 3, 0),
        ("", "eager={'dp': False}", 2, 4),
        ("--eager", "split={'tp': False}", 2, 5),
    ],
)
@pytest.mark.faults
def test_each_kind_of_group_opens_the_sockets_that_it_should(
    lab, flags, arguments, listening, connected
):
    body = f"""
        with meshcoord.init({arguments}) as s:
            before = sockets()
            s.barrier()
            cues.tell(sockets=before, totals=[total(s.group(axis)) for axis in ("dp", "tp")])
            s.barrier()
    """
    facts = run(lab, body, "--mesh", "dp=2,tp=2", *flags.split())
    assert [told["sockets"] for told in facts] == [[listening, connected]] * 4
    assert [told["totals"] for told in facts] == [[2, 1], [4, 1], [2, 5], [4, 5]]


def test_without_a_split_only_members_call_and_groups_may_overlap(lab):
    body = """
        with meshcoord.init() as s:
            for eager in (True, False):
                mine = [ranks for ranks in ([0, 1], [2, 1], [0, 1], [0, 1, 2]) if s.rank in ranks]
                before = sockets()[1]
                groups = [s.new_group(ranks, eager=eager, split=False) for ranks in mine]
                opened = sockets()[1] - before
                s.barrier()
                cues.tell(opened=opened, totals=list(map(total, groups)))
                s.barrier()
            assert s.rank != 3 or s.new_group([0, 1], split=False) is None
            s.barrier()
    """
    facts = run(lab, body)
    assert facts[2:4] == [
        {"rank": 1, "opened": 5, "totals": [1, 3, 1, 3]},
        {"rank": 1, "opened": 0, "totals": [1, 3, 1, 3]},
    ]


@pytest.mark.faults
def test_a_split_needs_every_rank(lab):
    body = """
        with meshcoord.init() as s:
            for ranks in ([0, 2], [1, 2], [2]):
                group = s.new_group(ranks, split=True)
                cues.tell(total=group and total(group))
            if s.rank < 2:
                attempt(lambda: s.new_group([0, 1], split=True, timeout=3))
                cues.give(f"gave-up-{s.rank}")
            cues.wait("gave-up-0"), cues.wait("gave-up-1")
    """
    facts = run(lab, body, workers=3)
    assert [told.get("total") for told in facts if told["rank"] == 1] == [None, 3, None, None]
    assert facts[3]["error"].startswith(
        "BarrierTimeout: after 3 s, new_group([0, 1]) as split gloo"
    )
    assert "still waits for rank 2. Last calls: rank 2: new_group([2])" in facts[3]["error"]


# Two ranks can be stuck before the third has come, so only the odd one is sure to be named alone.
DIFFERENT_CALLS = {
    "s.new_group([0, 1 + (s.rank == 2)])": (
        "rank 2: new_group([0, 2])",
        ": new_group([0, 1]) as split gloo",
    ),
    "s.new_group([0, 1, 2], split=s.rank > 0)": (
        "rank 0: new_group([0, 1, 2]) as eager gloo",
        ": new_group([0, 1, 2]) as split gloo",
    ),
    "s.new_group([s.rank, (s.rank + 1) % 3], eager=False)": ("rank 2: new_group([0, 2]) as lazy",),
    "s.new_mesh('a=3' if s.rank else 'b=3')": ("rank 0: new_mesh(b=3)", ": new_mesh(a=3)"),
}


def test_ranks_that_make_different_calls_are_named(lab):
    body = f"""
        for call in {list(DIFFERENT_CALLS)}:
            with meshcoord.init() as s:
                s.barrier()
                attempt(lambda: eval(call))
                s.barrier()
    """
    for told, named in zip(run(lab, body, workers=3), [*DIFFERENT_CALLS.values()] * 3, strict=True):
        assert "ranks made different calls" in told["error"]
        assert all(each in told["error"] for each in named), told


def test_no_one_waits_for_a_member_that_has_gone_on_to_a_barrier(lab):
    body = """
        with meshcoord.init() as s:
            attempt(lambda: s.new_group([0, 1] if s.rank == 0 else [1, 2], split=False))
            s.barrier("next")
    """
    [told] = run(lab, body, workers=3)
    assert "rank 0: new_group([0, 1]) as eager gloo; rank" in told["error"]
    assert "barrier('next')" in told["error"]


def test_no_one_waits_for_a_member_that_has_ended(lab):
    body = """
        s = meshcoord.init()
        attempt(lambda: s.new_group([0, 1] if s.rank == 0 else [1], split=False))
    """
    [told] = run(lab, body, workers=2)
    assert "rank 1: new_group([1]) as eager gloo, then close()" in told["error"]


@pytest.mark.faults
def test_a_groups_timeout_and_backend_are_its_own(lab):
    body = """
        with meshcoord.init(backend="gloo") as s:
            groups = [s.new_group([0, 1], split=split, timeout=2) for split in (True, False)]
            other = s.new_mesh("x=2", backend="cpu:gloo").get_group()
            cues.tell(backend=dist.get_backend_config(other), total=total(other))
            for group in groups if s.rank == 0 else []:
                try:
                    total(group)
                except RuntimeError as error:
                    cues.tell(error=str(error))
            s.barrier()
            assert total(None) == 1
    """
    first, *timeouts, _ = run(lab, body, workers=2)
    assert (first["backend"], first["total"]) == ("cpu:gloo", 1)
    assert ["Timed out waiting 2000ms" in told["error"] for told in timeouts] == [True, True]


def test_what_cannot_be_made_is_refused_with_the_reason(lab):
    refusals = {
        "meshcoord.init(eager={'dp': True})": "contradicts meshrun's --lazy",
        "meshcoord.init(split=True)": "a lazy group can't be split",
        "meshcoord.init(eager={'pp': False})": "names axis 'pp', but the mesh is dp=1",
        "meshcoord.init(split='no')": "must be True, False, or a dict",
        "meshcoord.init().new_group([0], eager=True, split=True)": "the world is lazy",
        "meshcoord.init().new_group([0], eager=False, split=True)": "a lazy group can't be split",
        "meshcoord.init().new_group([0], backend='nccl-ish')": "no backend",
        "meshcoord.init(eager=True)": "the open session was made otherwise",
        "meshcoord.init().new_group([0, 0])": "different ranks",
        "meshcoord.init().new_group([1])": "each from 0 to 0",
        "meshcoord.init().new_mesh('ep=2')": "needs 2 devices",
    }
    body = "".join(f"        attempt(lambda: {call})\n" for call in refusals)
    for told, reason in zip(run(lab, body, "--lazy", workers=1), refusals.values(), strict=True):
        assert reason in told["error"]


@pytest.mark.faults
def test_dense_and_expert_fsdp_meshes_train_side_by_side_with_every_kind_of_group(lab):
    body = """
        from torch import nn
        from torch.distributed.fsdp import fully_shard

        def build(expert_number):
            torch.manual_seed(0)
            dense, experts = nn.Linear(4, 4), [nn.Linear(4, 4) for _ in range(2)]
            return nn.Sequential(dense, experts[expert_number])

        def gradient(layer, ranks):
            '''Averaged over these ranks, worked out in one process.'''
            models = [build(rank % 2) for rank in ranks]
            for rank, model in zip(ranks, models):
                model(torch.full((2, 4), rank + 1.0)).square().sum().backward()
            return sum(model[layer].weight.grad for model in models) / len(ranks)

        for kind in ({"split": True}, {"split": False}, {"eager": False}):
            with meshcoord.init(**kind) as s:
                sparse = s.new_mesh("edp=-1,ep=2")
                model = build(sparse.get_local_rank("ep"))
                fully_shard(model[1], mesh=sparse["edp"])
                fully_shard(model, mesh=s.mesh["dp"])
                model(torch.full((2, 4), s.rank + 1.0)).square().sum().backward()
                expected = gradient(0, range(4)), gradient(1, range(s.rank % 2, 4, 2))
                for layer, wanted in zip(model, expected):
                    torch.testing.assert_close(layer.weight.grad.full_tensor(), wanted)
                cues.tell(rows=[len(layer.weight.grad.to_local()) for layer in model])
                s.barrier()
    """
    facts = run(lab, body)
    assert [told["rows"] for told in facts] == [[1, 2]] * 12


def test_the_report_tells_what_happened(lab):
    script = lab.script("""
        import meshcoord
        with meshcoord.init(mesh="pp=1,dp=2", eager={"pp": False}) as s:
            s.new_group([0, 1], split=False)
    """)
    lab.serve()
    lab.agent("a", "--nproc-per-node", 2, script, nnodes=1).exits(0)
    groups = lab.status()["ranks"][1]["report"]["groups"]
    assert [(group["name"], group["eager"], group["split"]) for group in groups] == [
        ("world", True, False),
        ("pp", False, False),
        ("dp", True, True),
        ("ranks 0-1", True, False),
    ]

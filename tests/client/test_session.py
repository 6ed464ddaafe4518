"""`init()` and the Session, in real workers."""

import pytest

from tests.support.harness import BIN, free_port

pytestmark = pytest.mark.torch


@pytest.mark.faults
def test_ranks_coords_groups_and_mesh_behind_a_shell_wrapper(lab):
    lab.write("wrap.sh", '#!/bin/sh\nsh -c "python -u $1" </dev/null\n', executable=True)
    script = lab.script("""
        import sys, cues, meshcoord, torch, torch.distributed as dist
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        def members(group):
            found = [None] * group.size()
            dist.all_gather_object(found, s.rank, group)
            return found

        with meshcoord.init() as s:
            assert meshcoord.init() is s and "grpc" not in sys.modules
            whole = torch.arange(4).reshape(2, 2)
            part = distribute_tensor(whole, s.mesh, [Shard(0), Replicate(), Shard(1)])
            cues.tell(
                place=[s.rank, s.world_size, s.local_rank, s.host_rank, s.generation, s.mode],
                coords=s.coords,
                device=str(s.device),
                groups=[members(s.group(*axes.split())) for axes in ("dp", "cp", "tp", "tp dp")],
                sliced=members(s.mesh["tp"].get_group()),
                part=part.to_local().item(),
            )
        assert not dist.is_initialized()
    """)
    lab.serve()
    flags = ("--nproc-per-node", 2, "--mesh", "dp=-1,cp=1,tp=2", "--no-python", "./wrap.sh")
    _, b = (agent.exits(0) for agent in lab.agents(*flags, script))
    assert b.facts[0] == {
        "rank": 2,
        "place": [2, 4, 0, 1, 0, "per-device"],
        "coords": {"dp": 1, "cp": 0, "tp": 0},
        "device": "cpu",
        "groups": [[0, 2], [2], [2, 3], [0, 1, 2, 3]],
        "sliced": [2, 3],
        "part": 2,
    }


@pytest.mark.faults
def test_a_barrier_holds_every_rank_and_a_timeout_names_the_missing(lab):
    script = lab.script("""
        import os, cues, meshcoord
        s = meshcoord.init(groups=False)
        for round in range(20):
            cues.give(f"{round}-{s.rank}")
            s.barrier("loop")
            assert all(os.path.exists(f"{round}-{rank}") for rank in range(4))

        if s.rank == 3:
            for rank in range(3):
                cues.wait(f"gave-up-{rank}")
        else:
            try:
                s.barrier("saved", timeout=3)
            except meshcoord.BarrierTimeout as error:
                cues.tell(missing=error.missing, message=str(error))
            cues.give(f"gave-up-{s.rank}")
        s.barrier("saved")
    """)
    lab.serve()
    a, b = (agent.exits(0) for agent in lab.agents("--nproc-per-node", 2, script))
    told = [(facts["missing"], facts["message"]) for facts in a.facts + b.facts]
    assert told == [([3], "barrier 'saved' was not reached by rank 3.")] * 3


def test_a_barrier_does_not_wait_for_a_rank_that_has_exited(lab):
    script = lab.script("import meshcoord\ns = meshcoord.init(groups=False)\ns.rank or s.barrier()")
    agent = lab.meshrun("--no-warm", "--nproc-per-node", 2, script)
    assert "Already exited: rank 1" in agent.exits(1).err


def test_init_works_again_after_close_and_adopts_the_scripts_own_world(lab):
    script = lab.script("""
        import cues, meshcoord, torch, torch.distributed as dist

        def total(group=None):
            dist.all_reduce(one := torch.ones(1), group=group)
            return one.item()

        for mesh in ("dp=2", "dp=1,tp=-1", "dp=2"):
            with meshcoord.init(mesh=mesh) as session:
                cues.tell(total=total(session.group("dp")))
        dist.init_process_group("gloo")
        with meshcoord.init() as session:
            cues.tell(total=total(session.group("dp")))
        cues.tell(total=total())
    """)
    facts = lab.meshrun("--nproc-per-node", 2, script).exits(0).facts
    assert [told["total"] for told in facts] == [2, 1, 2, 2, 2] * 2


def test_ranks_that_ask_for_different_meshes_are_named(lab):
    script = lab.script("""
        import os, meshcoord
        with meshcoord.init(groups=False) as everyone:
            everyone.barrier()
        meshcoord.init(mesh="dp=1,tp=3" if os.environ["RANK"] == "1" else "dp=3")
    """)
    agent = lab.meshrun("--nproc-per-node", 3, script).exits(1)
    assert "ranks 0, 2: init(mesh=dp=3, backend=gloo); rank 1: init(mesh=dp=1,tp=3," in agent.err


def test_the_probe_catches_a_group_with_the_wrong_members(lab):
    script = lab.script("""
        import meshcoord, meshcoord_protocol.mesh as arithmetic
        arithmetic.Mesh.groups = lambda self, axes: [[0], [1]]
        meshcoord.init()
    """)
    agent = lab.meshrun("--nproc-per-node", 2, script).exits(1)
    assert "group dp should hold ranks 0-1, but its probe found 1" in agent.err


MISTAKES = {
    "init(mesh='tp=1')": "init(mesh='tp=1') contradicts meshrun's --mesh, which gave dp=1",
    "init(mode='spmd')": "torch only has mode per-device",
    "init(runtime='jax')": "Give meshrun --runtime jax",
    "init(backend='nope')": "no backend 'nope'",
    "init(timeout=-1)": "must be a number of seconds",
    "init(groups=False).restart(mesh='dp=2')": "needs 2 devices",
    "init(groups=False).mesh": "isn't available after init(groups=False)",
    "init(groups=False).barrier('')": "the name for barrier() is empty",
}


def test_a_mistaken_call_is_explained(lab):
    script = lab.script(f"""
        import cues, meshcoord
        for call in {list(MISTAKES)}:
            try:
                eval(f"meshcoord.{{call}}")
            except meshcoord.UsageError as error:
                cues.tell(error=str(last := error))
        raise last
    """)
    agent = lab.meshrun("--no-warm", "--mesh", "dp=1", script).exits(1)
    for told, complaint in zip(agent.facts, MISTAKES.values(), strict=True):
        assert complaint in told["error"]
    assert "raised meshcoord.UsageError: the name for barrier() is empty" in agent.err


def test_under_torchrun_the_mesh_works_and_a_barrier_says_what_it_needs(lab):
    script = lab.script("""
        import cues, meshcoord
        with meshcoord.init(mesh="dp=1,tp=-1") as session:
            try:
                session.barrier()
            except meshcoord.UsageError as error:
                line = f"{session.coords} {session.group('tp').size()} {error}"
                open(f"rank-{session.rank}", "w").write(line)
    """)
    flags = ("--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    lab.start(BIN / "torchrun", *flags, script, env={"GLOO_SOCKET_IFNAME": "lo"}).exits(0)
    told = (lab.folder / "rank-1").read_text()
    assert told.startswith("{'dp': 0, 'tp': 1} 2 barrier() needs a coordinator")


def test_ranks_meet_though_torchrun_has_counted_their_restarts_differently(lab):
    script = lab.script("import cues, meshcoord; cues.tell(world=meshcoord.init().world_size)")
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [
        lab.python(script, env=shared | {"RANK": number, "TORCHELASTIC_RESTART_COUNT": number})
        for number in "01"
    ]
    assert [rank.exits(0).facts[0]["world"] for rank in ranks] == [2, 2]


def test_a_loop_that_evaluates_when_a_stop_comes_gets_the_time_to_save(lab):
    script = lab.script("""
        import time, cues
        from meshcoord._loops.steps import LoopSteps

        steps = LoopSteps()
        steps.begin(), steps.step(1), print("evaluating")
        while not cues.os.path.exists("evaluated"):
            steps.evaluating(), time.sleep(0.01)
        steps.step(2), cues.tell(stops=steps.is_stopping)
    """)
    agent = lab.meshrun(script)
    agent.wait_for("evaluating")
    agent.signal(15)
    agent.wait_for("waiting up to 900 s")
    lab.cue("evaluated")
    assert agent.exits(143).facts == [{"rank": 0, "stops": True}]

"""Hangs and stacks, with real workers."""

import json
import subprocess

import pytest

from tests.support.harness import needs_jax, wait_until

pytestmark = pytest.mark.faults

LOOP = """
    import os, time, cues, meshcoord, torch, torch.distributed as dist

    def load_batch():
        {trouble}

    with meshcoord.init() as s:
        for step in range(20):
            if (s.generation, s.rank, step) == (0, 2, 10):
                load_batch()
            dist.all_reduce(torch.ones(1))
            s.step(step)
"""
TWO_BY_TWO = ("--nproc-per-node", 2, "--mesh", "dp=2,tp=2")


@pytest.mark.parametrize(
    ("trouble", "detail"),
    [("time.sleep(600)", "train.py:4 in load_batch"), ("os.kill(os.getpid(), 19)", "suspended")],
)
def test_the_stuck_rank_is_the_cause_of_a_hang(lab, trouble, detail):
    lab.serve()
    flags = (*TWO_BY_TWO, "--hang-timeout", 4, "--max-restarts", 1)
    for agent in lab.agents(*flags, lab.script(LOOP.format(trouble=trouble))):
        assert "rank 2 on host b hung: no step for 4 s" in agent.exits(0).err
    why = lab.why()
    assert (why["cause"]["kind"], why["victims"]) == ("hang", [0, 1, 3])
    assert detail in why["cause"]["detail"]
    assert [stack["ranks"] for stack in why["stacks"]] == [[2], [0, 1, 3]]


def test_neither_a_slow_start_nor_a_debugger_is_a_hang(lab):
    script = lab.script("""
        import cues, meshcoord
        s = meshcoord.init(groups=False)
        cues.wait("go")
        s.step()
        breakpoint()
        s.close()
    """)
    lab.serve()
    agent = lab.agent(
        "a", "--no-warm", "--hang-timeout", 2, script, nnodes=1, stdin=subprocess.PIPE
    )
    other = lab.write(
        "hangs.py", "import cues, meshcoord as m; m.init(groups=False).step(); cues.wait('')"
    )
    lab.status(until=lambda status: status["ranks"] and status["ranks"][0]["report"])
    # A job that began later, with the same timeout, shows that enough time has passed.
    assert "hung" in lab.meshrun("--no-warm", "--hang-timeout", 2, other).exits(1).err
    lab.cue("go")
    lab.status(until=lambda status: "a rank is in a debugger" in status["reason"])
    agent.popen.communicate(b"continue\n")
    agent.exits(0)


@pytest.mark.parametrize("flags", [[], ["--no-python", "sh", "-c", "python train.py; true"]])
def test_stacks_show_the_odd_rank_of_an_unmodified_script(lab, flags):
    script = lab.script("""
        import cues, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        def données():
            cues.wait("finish")
        dist.get_rank() == 1 and données()
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
    """)
    lab.serve()
    agent = lab.agent("a", "--nproc-per-node", 3, *(flags or [script]), nnodes=1)
    lab.status(until=lambda status: status["phase"] == "running")

    def settled():
        with lab.client() as client:
            stacks = client.stacks("job")
        return [(s["ranks"], s["activity"]) for s in stacks] == [([1], "busy"), ([0, 2], "waiting")]

    wait_until(lambda: settled() and "in données" in lab.ask("stacks", "job").exits(0).out)
    odd, usual = json.loads(lab.ask("stacks", "job", "--json").exits(0).out)["stacks"]
    assert odd["frames"][0]["source"] == "dist.get_rank() == 1 and données()"
    assert usual["frames"][-1]["function"] == "all_reduce"
    lab.cue("finish")
    agent.exits(0)
    lab.ask("stacks", "job").is_refused("has already succeeded")
    assert lab.why()["cause"] is None


def test_a_deep_stack_in_a_process_with_threads_comes_whole_every_time(lab):
    script = lab.script("""
        import threading, cues
        for _ in range(4):
            threading.Thread(target=cues.wait, args=["finish"]).start()
        def descend(depth):
            descend(depth - 1) if depth else (print("ready"), cues.wait("finish"))
        descend(50)
    """)
    lab.serve()
    lab.agent("a", script, nnodes=1).wait_for("ready")
    with lab.client() as client:
        outermost = {client.stacks("job")[0]["frames"][0]["source"] for _ in range(40)}
    assert outermost == {"descend(50)"}


@needs_jax
def test_a_hang_is_told_from_a_wait_even_with_two_jax_ranks(lab):
    script = lab.script("""
        import time, jax, meshcoord
        from jax.sharding import NamedSharding, PartitionSpec
        with meshcoord.init() as s:
            layout = NamedSharding(s.mesh, PartitionSpec("dp"))
            x = jax.make_array_from_callback((2,), layout, lambda _: jax.numpy.ones(1))
            total = jax.jit(lambda x: x.sum())
            for step in range(20):
                (s.rank, step) == (0, 10) and time.sleep(600)
                float(total(x))
                s.step(step)
    """)
    lab.serve()
    for agent in lab.agents("--hang-timeout", 4, script):
        assert "failed: rank 0 on host a hung" in agent.exits(1).err

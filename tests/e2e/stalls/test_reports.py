"""Stalls of unmodified scripts with no timeout flag: each is reported, and none is ended."""

import json
import pickle
import subprocess
from pathlib import Path

import pytest

from tests.e2e.stalls.conftest import AS_NCCL, stuck
from tests.support.harness import needs_jax

pytestmark = pytest.mark.faults


def test_a_stall_is_reported_everywhere_and_so_is_its_end(lab, launch):
    body = """
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(9):
            (RANK, step) == (2, 5) and load_batch()
            model(one).backward(), optimizer.step()
        cues.wait("end")
    """
    agent = launch("job", body, ranks=4, hosts="ab")
    early = launch("early", "", init='RANK == 0 and load_batch(); dist.init_process_group("gloo")')

    message = (
        "ranks 0-1, 3 wait in all_reduce 11 on dp for rank 2 on host b, at train.py:5 in load_batch"
    )
    assert stuck(lab, "job") | {"seconds": 0} == {
        "seconds": 0,
        "ranks": [2],
        "hosts": ["b"],
        "operation": "all_reduce",
        "group": "dp",
        "message": message,
    }
    agent.wait_for(f"stuck: no progress for .*: {message}")
    shown = lab.ask("status", "job").exits(0).out
    assert "running, but stuck" in shown
    assert message in shown
    events = map(json.loads, lab.ask("events", "job", "--json").exits(0).out.splitlines())
    assert [message in event["message"] for event in events if event["kind"] == "stuck"] == [True]

    folder = Path(agent.wait_for("dumps are in (.*)\n"))
    assert "rank 1: waiting for other ranks" in (folder / "stacks_rank_0-1.txt").read_text()
    last = pickle.loads((folder / "gloo_trace_rank_1").read_bytes())["entries"][-1]
    assert (last["collective_seq_id"], last["retired"]) == (11, False)

    found = stuck(lab, "early")
    assert (found["ranks"], found["operation"], found["group"]) == ([0], "init_process_group", None)
    lab.cue("go")
    agent.wait_for("no longer stuck")
    assert (lab.status()["stuck"], lab.status()["looks_stuck"]) == (None, False)
    lab.cue("end"), agent.exits(0), early.exits(0)


# In each, some rank waits for this one for long enough to be reported.
WAITS = {
    "save": (0, "RANK == 0 and load_batch(); dist.barrier()"),
    "pipeline": (
        0,
        """
        early = dist.irecv(one.clone(), 1 - RANK, tag=1)
        (load_batch(), dist.send(one, 1)) if RANK == 0 else dist.recv(one, 0)
        dist.send(one, 1 - RANK, tag=1), early.wait()
        """,
    ),
    # Were an unfinished entry a wait, these two would be cycles.
    "async": (
        0,
        """
        other = dist.new_group()
        if RANK == 0:
            work = dist.all_reduce(one.clone(), group=other, async_op=True)
            load_batch()
        dist.barrier()
        work.wait() if RANK == 0 else dist.all_reduce(one, group=other)
        """,
    ),
    "background": (
        2,
        """
        saving, pair = dist.new_group([0, 1]), dist.new_group([0, 2])
        save = threading.Thread(target=dist.barrier, args=[saving])
        RANK == 0 and save.start()
        RANK == 2 and load_batch()
        RANK != 1 and dist.barrier(pair)
        dist.barrier()
        RANK == 1 and save.start()
        RANK < 2 and save.join()
        """,
    ),
    "future": (
        1,
        "RANK == 1 and load_batch(); dist.all_reduce(one, async_op=True).get_future().wait()",
    ),
    "any-source": (
        1,
        """
        dist.send(one, 0) if RANK else dist.recv(one)
        (load_batch(), dist.send(one, 0)) if RANK else dist.recv(one, 1)
        """,
    ),
    "debugger": (1, "RANK == 1 and breakpoint(); dist.barrier()"),
}
# In these, all is well however long it takes.
WORK = {
    "last-phase": "dist.barrier(); RANK == 0 and load_batch()",
    "compilation": """
        slow = lambda graph, _: load_batch() or graph.forward
        dist.all_reduce(torch.compile(torch.sin, backend=slow)(one))
    """,
    "evaluation": """
        pair = dist.new_group([0, 1])
        while RANK < 2 and one:
            dist.broadcast(one.fill_(not os.path.exists("go")), 0, pair), time.sleep(0.2)
        dist.barrier()
    """,
    "uneven-inputs": """
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        with model.join():
            while RANK == 0 and not os.path.exists("go"):
                model(one).backward(), time.sleep(0.2)
    """,
}


def test_a_sessions_group_goes_by_its_axis(lab):
    script = lab.script("""
        import cues, meshcoord, torch
        session = meshcoord.init()
        session.step(), session.rank and cues.wait("never")
        torch.distributed.all_reduce(torch.ones(1), group=session.group("dp"))
    """)
    agent = lab.meshrun("--nproc-per-node", 2, "--hang-timeout", 5, script)
    assert " on dp for rank 1" in agent.exits(1).err


def test_long_waits_and_long_work_end_nothing(lab, launch):
    bodies = WORK | {job: body for job, (_, body) in WAITS.items()}
    agents = {
        job: launch(job, body, ranks=3 if "pair" in body else 2, stdin=subprocess.PIPE)
        for job, body in bodies.items()
    }
    for job, (rank, _) in WAITS.items():
        assert stuck(lab, job)["ranks"] == [rank], job
    assert "in a debugger" in stuck(lab, "debugger")["message"]
    lab.cue("go")
    agents["debugger"].popen.communicate(b"continue\n")
    for job, agent in agents.items():
        assert ("stuck" in agent.exits(0).err) == (job not in WORK), job


def test_under_nccl_a_rank_that_is_blocked_anywhere_is_waiting(lab, launch):
    """Rank 0 waits for 1, and that for 2."""
    body = """
        first = dist.new_group([0, 1], group_desc="dp")
        second = dist.new_group([1, 2], group_desc="tp")
        RANK == 2 and load_batch()
        RANK > 0 and int(fake_nccl.all_reduce(second))
        RANK < 2 and int(fake_nccl.all_reduce(first))
    """
    agent = launch("job", body, ranks=3, init=AS_NCCL)
    assert stuck(lab, "job")["message"] == (
        "rank 1 waits in all_reduce 1 on tp for rank 2 on host a, at train.py:5 in load_batch; "
        "rank 0 waits in turn"
    )
    lab.cue("go"), agent.exits(0)


@needs_jax
def test_an_unmodified_jax_script_shows_its_steps_and_its_stall(lab):
    script = lab.script("""
        import cues, jax, jax.numpy as jnp, numpy
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        jax.distributed.initialize()
        layout = NamedSharding(Mesh(jax.devices(), ["dp"]), PartitionSpec("dp"))
        x = jax.make_array_from_callback((2,), layout, lambda _: numpy.ones(1))
        train = jax.jit(lambda state, x: [each + x.sum() for each in state])
        evaluate = jax.jit(lambda state: state[0] * 2)
        state = train([jnp.zeros(())] * 3, x)
        for step in range(20):
            (jax.process_index(), step) == (1, 10) and cues.wait("go")
            state = train(state, x)
            [numpy.array(evaluate(state) + 1) for _ in range(3)]
    """)
    lab.serve()
    agents = lab.agents(script)
    found = stuck(lab, "job")
    assert found["message"] == "rank 0 waits for rank 1 on host b, at cues.py:7 in wait"
    assert (found["operation"], found["group"]) == (None, None)
    assert 9 <= lab.status()["progress"]["step"] <= 12
    lab.cue("go")
    assert ["no slow rank is named" in agent.exits(0).err for agent in agents] == [True, False]

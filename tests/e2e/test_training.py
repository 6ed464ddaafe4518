"""Real training, through coordinator, agents and client."""

import re
import signal

import pytest

from tests.support.harness import ROOT

pytestmark = pytest.mark.torch


def losses(output):
    return [
        (int(step), float(loss)) for step, loss in re.findall(r"step +(\d+) +loss (\S+)", output)
    ]


@pytest.mark.faults
@pytest.mark.long
def test_the_demo_survives_its_kills_and_matches_a_single_process(lab):
    arguments = ("--log-every", 1, "--steps", 80)
    demo = lab.python(ROOT / "examples/demo.py", *arguments)
    demo.wait_for("host b's agent"), demo.exits(0)
    alone = dict(losses(lab.python(ROOT / "examples/transformer.py", *arguments).exits(0).out))

    assert re.search(r"3 +b +1 +dp=1,tp=1 +\d+ +initialized +gloo", demo.out)
    assert "rank 3 on host b was killed by SIGKILL" in demo.out
    assert "host b was lost" in demo.out
    assert re.search(r"gen 1 +restored +restored step \d+ from each host's own memory", demo.out)
    assert re.search(r"gen 2 +starting +mesh dp=1,tp=2.*\n.*\n.*restored step \d+", demo.out)
    assert {step for step, _ in losses(demo.out)} == set(range(1, 81))
    for step, loss in losses(demo.out):
        assert loss == pytest.approx(alone[step], abs=1e-3)
    assert alone[80] < alone[1] - 2


@pytest.mark.faults
def test_a_coordinator_killed_in_mid_training_restarts_no_worker_and_loses_nothing(lab):
    script = lab.script("""
        import os, cues, meshcoord, torch, torch.distributed as dist

        with meshcoord.init() as session:
            if session.generation == 0:
                os._exit(1)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for step, cue in enumerate(["go", "go", "it-is-down", "it-is-down"]):
                cues.wait(cue)
                model(torch.ones(2)).square().sum().backward()
                optimizer.step()
                print("trained step", step)
            session.barrier("across the gap")
            cues.wait("checked")
    """)
    coordinator = lab.serve()
    a, b = lab.agents("--nproc-per-node", 2, "--mesh", "dp=2,tp=2", "--max-restarts", 1, script)

    def all_reported(status):
        return status["generation"] == 1 and all(rank["report"] for rank in status["ranks"])

    lab.cue("go")
    a.wait_for("trained step 1", times=2)
    before = lab.status(until=all_reported)
    with lab.client() as client:
        events = list(client.events("job"))

    coordinator.signal(signal.SIGKILL)
    coordinator.exits(-signal.SIGKILL)
    lab.cue("it-is-down")
    b.wait_for("trained step 3", times=2)
    lab.serve()

    after = lab.status(until=all_reported)
    moving = dict.fromkeys(("progress", "generations", "lost"))
    assert after | moving == before | moving
    assert after["lost"]["seconds"] > 0
    with lab.client() as client:
        *kept, added = client.events("job")
    assert (kept, added["kind"]) == (events, "recovered")
    lab.cue("checked")
    a.exits(0), b.exits(0)


@pytest.mark.parametrize("start", [[], ["--no-warm"]], ids=["warm", "cold"])
@pytest.mark.faults
def test_an_unmodified_torchrun_script_gets_torchruns_environment(lab, start):
    script = lab.script("""
        import os, cues, torch, torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor([dist.get_rank()]))
        cues.tell(total=total.item(), environment=dict(os.environ))
        dist.destroy_process_group()
    """)
    lab.serve()
    token = (lab.home / ".config/meshcoord/token").read_text().strip()
    variables = {"MESHCOORD_NPROC_PER_NODE": "2", "MESHCOORD_TOKEN": token, "RANK": "9"}
    a, b = (agent.exits(0) for agent in lab.agents(*start, script, env=variables))

    assert [(f["rank"], f["total"]) for f in a.facts + b.facts] == [(0, 6), (1, 6), (2, 6), (3, 6)]
    environment = b.facts[1]["environment"]
    expected = """
        LOCAL_RANK=1 GROUP_RANK=1 ROLE_RANK=3 ROLE_NAME=default WORLD_SIZE=4 LOCAL_WORLD_SIZE=2
        GROUP_WORLD_SIZE=2 ROLE_WORLD_SIZE=4 MASTER_ADDR=127.0.0.1 OMP_NUM_THREADS=1
        TORCHELASTIC_RESTART_COUNT=0 TORCHELASTIC_MAX_RESTARTS=0 TORCHELASTIC_RUN_ID=job
        TORCHELASTIC_USE_AGENT_STORE=True TORCH_NCCL_ASYNC_ERROR_HANDLING=1
        TORCH_FR_BUFFER_SIZE=2000
    """
    assert dict(pair.split("=") for pair in expected.split()).items() <= environment.items()
    assert [name for name in environment if name.startswith("MESHCOORD")] == ["MESHCOORD_AGENT"]
    assert token not in a.out

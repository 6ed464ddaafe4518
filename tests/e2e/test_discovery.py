"""Agents that find each other with no flags."""

import pytest

from tests.support.harness import free_port

TELLS = "import os, cues; cues.tell(world=os.environ['WORLD_SIZE'])"


# Every name is one of loopback's, so that nothing is looked up.
SCHEDULERS = {
    "Slurm": lambda index: {
        "SLURM_JOB_ID": "5",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "SLURM_NODEID": index,
    },
    "Open MPI": lambda index: {
        "OMPI_COMM_WORLD_SIZE": "2",
        "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
        "OMPI_COMM_WORLD_RANK": index,
    },
    "a Kubernetes Job": lambda index: {
        "JOB_COMPLETIONS": "2",
        "JOB_COMPLETION_INDEX": index,
        "HOSTNAME": f"gpt-{index}",
        "MASTER_ADDR": "127.0.0.1",
    },
    "the TPU variables": lambda index: {
        "TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.2",
        "TPU_WORKER_ID": index,
    },
    "the XRT variables": lambda index: {
        "XRT_WORKERS": "w:0;localhost:1|w:1;localhost:2",
        "XRT_HOST_ORDINAL": index,
    },
}


@pytest.mark.parametrize("source", SCHEDULERS)
def test_agents_find_each_other_with_no_flags(lab, source):
    script, port = lab.script(TELLS), {"MASTER_PORT": str(free_port())}
    agents = {
        rank: lab.meshrun(script, env=SCHEDULERS[source](str(rank)) | port) for rank in (1, 0)
    }
    for rank, agent in agents.items():
        assert agent.exits(0).facts == [{"rank": rank, "world": "2"}]
        assert agent.err.count(f"meshrun: from {source}: job ") == 1


def test_flags_come_first_and_a_batch_script_is_one_host(lab):
    script, step = lab.script(TELLS), SCHEDULERS["Slurm"]("1")
    batch = {"SLURM_JOB_NODELIST": "n[1-4]", "SLURM_NODEID": "0"}
    for flags, variables in ((["--nnodes", 1], step), (["--standalone"], step), ([], batch)):
        assert lab.meshrun(*flags, script, env=variables).exits(0).facts == [
            {"rank": 0, "world": "1"}
        ]
    odd_pod = {"JOB_COMPLETION_INDEX": "0", "HOSTNAME": "node"}
    lab.meshrun(script, env=odd_pod).is_refused("must end in -0", "--standalone")
    lab.meshrun("--nnodes", 1, script, env=odd_pod).exits(0)
    pod = {"JOB_COMPLETION_INDEX": "0", "HOSTNAME": "gpt-0"}
    lab.meshrun(script, env=pod).is_refused("Set JOB_COMPLETIONS", "--nnodes")


def test_node_ranks_may_run_against_the_schedulers_order(lab):
    script, port = lab.script(TELLS), {"MASTER_PORT": str(free_port())}
    agents = [
        lab.meshrun("--node-rank", 1 - n, script, env=SCHEDULERS["Slurm"](str(n)) | port)
        for n in (0, 1)
    ]
    assert [agent.exits(0).facts[0]["rank"] for agent in agents] == [1, 0]


def test_a_node_rank_is_obeyed_and_cannot_be_taken_twice(lab):
    script = lab.script(TELLS)
    lab.serve()
    a = lab.agent("a", "--node-rank", 1, script)
    a.wait_for("waiting for 1 more host")
    lab.agent("c", "--node-rank", 1, script).is_refused("--node-rank 1 is taken by host a")
    lab.agent("c", "--node-rank", 2, script).is_refused("from 0 to 1")
    assert lab.agent("b", script).exits(0).facts[0]["rank"] == 0
    assert a.exits(0).facts[0]["rank"] == 1

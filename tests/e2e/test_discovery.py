"""Agents that find each other with no flags."""

import pytest

from tests.support.harness import free_port

pytestmark = pytest.mark.frameworks(False)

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
    odd_pod = {"JOB_COMPLETION_INDEX": "0", "JOB_COMPLETIONS": "2", "HOSTNAME": "node"}
    lab.meshrun(script, env=odd_pod).is_refused("must end in -0", "--standalone")
    lab.meshrun("--nnodes", 1, script, env=odd_pod).exits(0)


STEP = SCHEDULERS["Slurm"]("1")


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("", STEP | {"SLURM_PTY_PORT": "4000"}),
        ("", STEP | {"SLURM_STEP_ID": "4294967290"}),
        ("", STEP | {"TORCHELASTIC_RUN_ID": "outer", "LOCAL_RANK": "0"}),
        ("--rdzv_backend c10d --rdzv_endpoint localhost:0", STEP),
        ("--master_addr 127.0.0.1", STEP),
        ("--rdzv_backend c10d --rdzv_endpoint localhost:0", SCHEDULERS["Open MPI"]("1")),
        ("", {"SLURM_JOB_NODELIST": "n[1-4]", "SLURM_STEP_NODELIST": "", "SLURM_STEP_ID": ""}),
        ("", {"JOB_COMPLETION_INDEX": "3", "HOSTNAME": "sweep-3"}),
        ("", {"JOB_COMPLETION_INDEX": "3", "HOSTNAME": "node"}),
    ],
)
def test_a_line_that_means_one_host_is_one_host_under_a_scheduler(lab, flags, variables):
    agent = lab.meshrun(*flags.split(), lab.script(TELLS), env=variables).exits(0)
    assert agent.facts == [{"rank": 0, "world": "1"}]
    assert ("Set JOB_COMPLETIONS" in agent.err) == ("HOSTNAME" in variables)


@pytest.mark.parametrize(
    ("source", "inherited"),
    [
        ("Open MPI", {"SLURM_PTY_PORT": "4000"}),
        ("Slurm", {"SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": "999999999"}),
        ("Slurm", {"TORCHELASTIC_RUN_ID": "mine"}),
    ],
)
def test_variables_that_the_tasks_have_only_inherited_do_not_split_a_job(lab, source, inherited):
    script, inherited = lab.script(TELLS), inherited | {"MASTER_PORT": str(free_port())}
    for agent in [lab.meshrun(script, env=SCHEDULERS[source](n) | inherited) for n in "01"]:
        assert agent.exits(0).facts[0]["world"] == "2"


def test_a_launch_from_inside_a_worker_is_a_job_of_its_own(lab):
    inner = lab.write("inner.py", TELLS)
    script = lab.script(f"""
        import subprocess, sys
        subprocess.run([sys.executable, "-m", "meshcoord", "--nproc-per-node=3", "{inner}"])
    """)
    port = {"MASTER_PORT": str(free_port())}
    for agent in [lab.meshrun(script, env=SCHEDULERS["Slurm"](n) | port) for n in "01"]:
        assert [told["world"] for told in agent.exits(0).facts] == ["3"] * 3


def test_the_hosts_that_a_scheduler_has_started_and_that_are_missing_are_named(lab):
    step = {"SLURM_STEP_NODELIST": "127.0.0.[1-4]", "MASTER_PORT": str(free_port())}
    script = lab.script("")
    agents = [lab.meshrun(script, env=SCHEDULERS["Slurm"](n) | step) for n in "02"]
    for agent in agents:
        agent.wait_for(r"2 of 4 joined .* Missing: 127.0.0.\[2,4\]")


def test_of_two_agents_on_each_node_one_is_taken_and_all_are_warned(lab):
    step = {"SLURM_STEP_TASKS_PER_NODE": "2(x2)", "MASTER_PORT": str(free_port())}
    script = lab.script(TELLS + "; cues.wait('go')")

    def start(node):
        tasks = (SCHEDULERS["Slurm"](node) | step | {"SLURM_LOCALID": task} for task in "01")
        return [lab.meshrun("--nnodes", 2, script, env=task) for task in tasks]

    first = start("0")
    first[0].wait_for("so as to have one host on each machine")
    second = start("1")
    for agent in (*first, *second):
        agent.wait_for("warning: .* Start one agent on each machine")
    lab.cue("go")
    assert [sum(len(a.exits(0).facts) for a in node) for node in (first, second)] == [1, 1]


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

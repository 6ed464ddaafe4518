"""`coordinator plan`, agents that find each other with no flags, and hosts that differ."""

import json
import re

import pytest

from tests.harness import free_port

TELLS = "import os, cues; cues.tell(world=os.environ['WORLD_SIZE'])"


def test_plan_shows_the_plan_that_a_live_coordinator_makes(lab):
    places = {"n1": "z/a", "n2": "z/b", "n10": "z/a", "n11": "z/b"}
    lab.write("hosts", "".join(f"{name} slots=2 topology={at}\n" for name, at in places.items()))
    command = ("plan", "--mesh", "dp=-1,tp=4", "--hostfile", "hosts")
    shown = lab.coordinator(*command).exits(0).out
    assert re.search(r"1 +4-7 +n2:0-1 n11:0-1 +z/b", shown)
    assert "dp crosses racks within one zone\ntp crosses hosts within one rack\n" in shown
    planned = json.loads(lab.coordinator(*command, "--json").exits(0).out)

    lab.serve()
    flags = ("--nproc-per-node", 2, "--mesh", "dp=-1,tp=4", lab.script(""))
    for agent in [
        lab.agent(name, "--topology", at, *flags, nnodes=4) for name, at in places.items()
    ]:
        assert "warning: axis tp=4 crosses hosts" in agent.exits(0).err
    live = lab.status()
    for rank in live["ranks"]:
        rank["pid"] = None
    for host in live["hosts"]:
        host["stage"] = None
    for key in ("mesh", "mode", "digest", "hosts", "ranks"):
        assert planned[key] == live[key]


def test_plan_takes_a_hostlist_or_the_environment(lab):
    hosts = ("--hosts", "node[01-04]", "--devices-per-host", 4)
    planned = json.loads(
        lab.coordinator("plan", *hosts, "--mesh", "dp=8", "--mode", "spmd", "--json").exits(0).out
    )
    assert [host["state"] for host in planned["hosts"]] == ["active"] * 2 + ["spare"] * 2
    assert [len(rank["devices"]) for rank in planned["ranks"]] == [4, 4]

    xrt = {"XRT_WORKERS": "localservice:0;grpc://localhost:40934", "GPU_NUM_DEVICES": "1"}
    found = lab.coordinator("plan", "--from-env", env=xrt).exits(0)
    assert (found.err, "localhost:0" in found.out) == ("1 host, from the XRT variables\n", True)
    lab.coordinator("plan", "--from-env").is_refused("no variable of")
    lab.coordinator("plan", *hosts, "--mesh", "dp=3,tp=5").is_refused("needs 15 devices")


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


def test_the_odd_host_is_named_though_it_joined_first_and_no_secret_travels(lab):
    script, other = lab.script(""), lab.write("edited.py", "pass")
    (lab.folder.parent / "site-packages/torch-1.0.dist-info").mkdir()
    coordinator = lab.serve()
    odd = lab.agent("a", other, "--key=hunter2", nnodes=3, env={"NCCL_DEBUG": "hunter2"})
    odd.wait_for("waiting for 2 more hosts")
    usual = [lab.agent(name, script, nnodes=3, env={"PYTHONPATH": ""}) for name in "bc"]
    for agent in (odd, *usual):
        warnings = re.findall(
            r"warning: (.*) differs: (\S+) on a, but (\S+) on b, c", agent.exits(0).err
        )
        assert [field for field, *_ in warnings] == [
            "NCCL_DEBUG",
            "the arguments",
            "the script",
            "torch",
        ]
    stored = b"".join(file.read_bytes() for file in lab.folder.glob("jobs.db*"))
    assert b"NCCL_DEBUG" in stored
    assert b"hunter2" not in stored + coordinator.err.encode()


def test_strict_refuses_a_host_that_differs(lab):
    script = lab.script("")
    lab.serve()
    a = lab.agent("a", "--strict", script)
    a.wait_for("waiting for 1 more host")
    lab.agent("b", script, env={"XLA_FLAGS": "-x"}).is_refused(
        "host b isn't like", "XLA_FLAGS differs"
    )
    lab.agent("b", "--strict", script).exits(0)

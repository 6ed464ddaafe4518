"""A launch that can't work says why, on every host."""

import pytest

from tests.support.harness import needs_jax

pytestmark = pytest.mark.frameworks(False)


@pytest.mark.faults
def test_where_every_host_has_node_rank_0_each_says_so(network, lab):
    machines = network.machine(), network.machine()
    flags = ("--nnodes", 2, "--node_rank", 0, "--master_addr", machines[0].address)
    head, other = (
        lab.meshrun(*flags, "--join-timeout", 2, lab.script(""), inside=m) for m in machines
    )
    for agent in (head, other):
        assert "Each host needs a --node-rank of its own" in agent.exits(1).err
    assert f"--master-addr {machines[0].address} is another machine" in other.err
    assert "is another machine" not in head.err


def test_where_no_host_has_it_each_says_so(lab):
    flags = ("--nnodes", 2, "--node_rank", 1, "--rdzv_endpoint", lab.address, "--join-timeout", 1)
    assert (
        "The agent that has --node-rank 0 runs it"
        in lab.meshrun(*flags, lab.script("")).exits(1).err
    )


def test_hosts_with_ids_of_their_own_are_told_of_each_other(lab):
    flags = ("--nnodes", 2, "--rdzv_backend", "c10d", "--rdzv_endpoint", lab.address, "--rdzv_id")
    agents = {name: lab.meshrun(*flags, name, lab.script("")) for name in ("111", "222")}
    for ours, theirs in (("111", "222"), ("222", "111")):
        agents[ours].wait_for(f"but for job {theirs}. .* the same --rdzv-id")


def test_those_who_wait_hear_who_was_turned_away(lab):
    script = lab.script("")
    lab.serve()
    waiting = lab.agent("a", script)
    waiting.wait_for("waiting for 1 more host")
    lab.agent("b", script, env={"MESHCOORD_TOKEN": "wrong"}).exits(2)
    waiting.wait_for("an agent at 127.0.0.1 was turned away: it has another token")
    lab.agent("c", "--max-restarts", 3, script).exits(2)
    waiting.wait_for(
        "host c at 127.0.0.1 was turned away: .* --max-restarts is 3 here, 0 in the job"
    )


@needs_jax
@pytest.mark.frameworks(True)
def test_jax_behind_a_wrapper_is_told_of_the_flag(lab):
    lab.script("import jax; jax.distributed.initialize(cluster_detection_method='deactivate')")
    wrapper = ("--no-python", "sh", "-c", "python train.py; exit $?")
    printed = lab.meshrun(*wrapper).exits(1).err
    assert "warning: the script imports jax" in printed
    assert printed.rstrip().endswith("give --runtime jax.")
    assert "--runtime" not in lab.meshrun("--runtime", "jax", *wrapper).exits(0).err


def test_a_signal_behind_a_shell_is_named_and_a_scripts_own_code_is_not_one(lab):
    lab.script("import os; os.kill(os.getpid(), 11)")
    wrapped = lab.meshrun("--no-python", "sh", "-c", "python train.py; exit $?")
    assert "was killed by SIGSEGV" in wrapped.exits(139).err
    lab.script("raise SystemExit(139)")
    assert "exited with code 139" in lab.meshrun("--no-python", "python", "train.py").exits(139).err


def test_an_empty_variable_that_would_break_the_job_counts_as_unset(lab):
    names = "PYTHON_EXEC GLOO_SOCKET_IFNAME OMP_NUM_THREADS TORCH_NCCL_ASYNC_ERROR_HANDLING"
    empty = dict.fromkeys(f"{names} MASTER_ADDR MASTER_PORT PET_NNODES MINE".split(), "")
    script = lab.script("import os, cues; cues.tell(**os.environ)")
    told = lab.meshrun("--nproc-per-node", 2, script, env=empty).exits(0).facts[0]
    assert [told[name] for name in (*names.split()[1:], "MINE")] == ["lo", "1", "1", ""]

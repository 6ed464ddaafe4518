"""What torchrun's flags do beyond what tests/ecosystem can compare."""

import signal
import socket
from pathlib import Path

import pytest

from tests.support.harness import free_port

TELLS = "import os, cues; cues.tell(**os.environ)"


def test_a_flag_with_no_meaning_costs_one_line(lab):
    flags = "--monitor_interval 5 --logs-specs x --rdzv-conf use_libuv=0 --numa-binding node"
    agent = lab.meshrun(*flags.split(), "--rdzv-backend=c10d", "--node-rank=3", lab.script(""))
    assert agent.exits(0).err.count(" no effect") == 5


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--nproc-per-node many", "not a number, auto, gpu or cpu"),
        ("--nproc-per-node gpu", "leaves no GPU"),
        ("--redirects 4", "not 0, 1, 2, 3"),
        ("--rdzv-conf join_timeout=soon", "must be a number"),
        ("--rdzv-conf is_host", "not a list like"),
        ("--signals-to-handle SIGKILL", "not a signal that we can handle"),
        ("--log-dir train.py", "can't write logs in train.py"),
        ("--rdzv 1", "No such option"),
        ("--nnodes 2 --rdzv-backend zeus --rdzv-endpoint 127.0.0.1:1", "Give --coordinator"),
        ("--rdzv-conf store_type=redis", "must be tcp or file"),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-conf store_type=file --rdzv-endpoint no/x", "meet"),
        ("--nnodes= --role=", "neither a number of hosts"),
        ("--local-addr a/b", "can't read address"),
    ],
)
def test_a_bad_value_is_named(lab, flags, complaint):
    lab.meshrun(*flags.split(), lab.script("")).is_refused(complaint)


@pytest.mark.faults
def test_is_host_says_who_embeds_and_the_timeouts_are_honoured(lab):
    flags = ("--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", lab.address, "--rdzv-conf")
    script = lab.script("import cues; print('ready'); cues.wait('never')")
    assert (
        "Gave up after 1 s" in lab.meshrun(*flags, "is_host=0,join_timeout=1", script).exits(1).err
    )
    guest = lab.meshrun(*flags, "is_host=false", script)
    guest.wait_for("can't reach a coordinator")
    host = lab.meshrun(*flags, "is_host=1,keep_alive_interval=1,keep_alive_max_attempt=4", script)
    guest.wait_for("ready")
    guest.signal(signal.SIGKILL)
    host.wait_for("no contact for 4 s")


def test_the_ports_can_be_fixed_and_stay_so_after_a_restart(lab):
    script = lab.script(
        TELLS + "; raise SystemExit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    )
    agent = lab.meshrun("--rendezvous-port", port := free_port(), "--max-restarts", 1, script)
    assert [told["MASTER_PORT"] for told in agent.exits(0).facts] == [str(port)] * 2
    with socket.create_server(("127.0.0.1", port)):
        taken = lab.meshrun("--master-port", port, script).exits(1)
    assert f"can't listen on 127.0.0.1:{port}: Address already in use" in taken.err


def test_hosts_with_separate_homes_are_told_how_to_share_the_token(lab, tmp_path):
    host, _, port = lab.address.partition(":")
    flags = ("--nnodes", 2, "--master-addr", host, "--master-port", port, "--node-rank")
    script, elsewhere = lab.script(""), {"HOME": str(tmp_path / "other"), "USER": "another"}
    first = lab.meshrun(*flags, 0, script)
    first.wait_for("waiting for 1 more host")
    lab.meshrun(*flags, 1, script, env=elsewhere).is_refused(
        "`coordinator token`", "MESHCOORD_TOKEN"
    )
    first.wait_for("an agent at 127.0.0.1 was turned away: it has no token. .* MESHCOORD_TOKEN")
    token = lab.coordinator("token").exits(0).out.strip()
    lab.meshrun(*flags, 1, script, env=elsewhere | {"MESHCOORD_TOKEN": token}).exits(0)
    first.exits(0)


def test_a_signal_to_handle_ends_the_job_and_reaches_the_workers(lab):
    script = lab.script("""
        import signal, sys, cues
        signal.signal(signal.SIGUSR1, lambda *_: print("got it"))
        print("ready")
        cues.wait("never")
    """)
    variables = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3"}
    agent = lab.meshrun("--signals-to-handle", "SIGTERM,SIGUSR1", script, env=variables)
    agent.wait_for("ready")
    agent.signal(signal.SIGUSR1)
    assert "got it" in agent.exits(128 + signal.SIGUSR1).out
    assert "waiting up to 3 s" in agent.err


def test_each_generation_has_its_logs_and_a_hidden_ranks_failure_is_still_explained(lab):
    script = lab.script("import os; assert os.environ['RANK'] == '0', 'bad batch'")
    flags = ("--nproc-per-node", 2, "--max-restarts", 1, "--redirects", 3)
    agent = lab.meshrun(*flags, script).exits(1)
    assert "raised AssertionError: bad batch" in agent.err
    logs = Path(agent.wait_for(r"logs go to (\S+)"))
    for attempt in (0, 1):
        assert "bad batch" in (logs / f"attempt_{attempt}/1/stderr.log").read_text()


def test_no_folder_is_left_where_none_was_asked_for(lab):
    [told] = lab.meshrun(lab.script(TELLS)).exits(0).facts
    assert told["TORCHELASTIC_ERROR_FILE"].startswith(lab.environment["TMPDIR"])
    assert not list(Path(lab.environment["TMPDIR"]).iterdir())


def test_standalone_ignores_a_static_rendezvous(lab):
    with socket.create_server(("127.0.0.1", port := free_port())):
        lab.meshrun("--standalone", "--master-port", port, "--node-rank", 1, lab.script("")).exits(
            0
        )


def test_nproc_per_node_means_that_many_processes_in_any_runtime(lab):
    agent = lab.meshrun("--runtime", "jax", "--nproc-per-node", 2, lab.script(TELLS))
    assert [told["WORLD_SIZE"] for told in agent.exits(0).facts] == ["2", "2"]

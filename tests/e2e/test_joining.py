"""Finding each other, and every way of getting that wrong."""

import signal
import socket

import psutil
import pytest


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("--mesh dp=3,tp=4 --nproc-per-node 4 train.py", "needs 12 devices, but 1 host x 4"),
        ("--mesh dp=2,tp train.py", "'tp' is not NAME=SIZE"),
        ("trian.py", "can't open the script trian.py: No such file"),
        ("--lazy --split train.py", "a lazy group can't be split"),
        ("--eager --lazy train.py", "can't be used together"),
        ("--mode spmd train.py", "torch runs one process for each device"),
        ("--auto-sharding train.py", "is for --runtime xla"),
        ("--runtime xla --nnodes 2 train.py", "can't run 2 processes on CPU"),
        ("--runtime xla --mode per-device --nproc-per-node 3 train.py", "3 processes on CPU"),
        ("--device cuda train.py", "leaves no GPU"),
        ("--device tpu train.py", "sysfs shows no TPU"),
        (".", "is a folder"),
        ("-m trian", "there is no module named trian"),
        ("--no-python ./nothing", "there is no program ./nothing"),
        ("--no-python ./train.py", "chmod +x"),
        ("wrapper.sh", "Run it with --no-python"),
        ("--nnodes 0 train.py", "--nnodes is 0"),
        ("--nnodes two train.py", "'two' is neither a number of hosts nor MIN:MAX"),
        ("--nnodes 4:2 train.py", "the MIN of --nnodes is 4, but must be from 1 to 2"),
        ("--nnodes 1:2 --mesh dp=2 train.py", "Give one axis the size -1"),
        ("--spares -1 train.py", "--spares is -1"),
        ("--nproc_per_node 257 train.py", "must be from 1 to 256"),
        ("--max-restarts -1 train.py", "--max-restarts is -1"),
        ("--join-timeout nan train.py", "not a number of seconds"),
        ("--coordinator http://a:1 train.py", "Write HOST:PORT"),
        ("--job= train.py", "the job name is empty"),
        ("--preload nothing train.py", "no such module"),
        ("--nodes 2 train.py", "No such option"),
        ("", "Missing argument"),
    ],
)
def test_meshrun_refuses_bad_input(lab, arguments, phrase):
    lab.script("print('ran')")
    lab.write("wrapper.sh", "true")
    assert lab.meshrun(*arguments.split()).is_refused(phrase).out == ""


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("--store postgres://x", "Use sqlite:PATH, etcd://"),
        ("--store etcd://me@127.0.0.1:1", "needs a user and a password"),
        ("--store memory --etcd-password-file x", "are for --store etcd://"),
        ("--tls-cert nowhere.pem", "must be given together"),
        ("--tls-cert nowhere.pem --tls-key cues.py", "can't read --tls-cert nowhere.pem"),
        ("--tls-cert cues.py --tls-key cues.py", "must be PEM"),
        ("--tls-ca cues.py", "holds no PEM certificate"),
        ("--store sqlite:.", "can't use the store"),
        ("--listen nonsense:port", "Write HOST:PORT"),
        ("--host-timeout 0", "not a number of seconds"),
    ],
)
def test_serve_refuses_bad_input(lab, arguments, phrase):
    lab.coordinator("serve", "--listen", lab.address, *arguments.split()).is_refused(phrase)


def test_a_second_coordinator_is_refused_the_port_and_the_file(lab):
    lab.serve()
    serve = ("serve", "--store", "sqlite:jobs.db", "--listen")
    lab.coordinator(*serve, lab.address).is_refused(lab.address, "the port is in use")
    lab.coordinator(*serve, "127.0.0.1:0").is_refused("another coordinator has it")


def test_a_wrong_or_missing_token_is_refused_with_how_to_share_it(lab, tmp_path):
    script = lab.script("")
    lab.serve()
    wrong = lab.agent("a", script, env={"MESHCOORD_TOKEN": "guess"})
    missing = lab.agent("b", script, env={"HOME": str(tmp_path / "elsewhere")})
    lab.agent("c", "--token-file", "typo", script).is_refused("there is no token file typo")
    wrong.is_refused("the token is wrong", "coordinator token")
    missing.is_refused("we have none", "coordinator token")
    lab.ask("status", "--insecure").is_refused("we have none")


def test_a_differing_spec_or_a_taken_id_is_refused_and_the_job_goes_on(lab):
    script = lab.script("")
    lab.serve()
    a = lab.agent("a", script)
    a.wait_for("waiting for 1 more host")
    lab.agent("b", "--mesh", "dp=2", "--max-restarts", 3, script).is_refused(
        "--mesh is dp=2 here, dp=-1 in the job", "--max-restarts is 3 here, 0 in the job"
    )
    lab.agent("a", script).is_refused("host id a is held", "127.0.0.1")
    lab.agent("b", script).exits(0)
    a.exits(0)


def test_a_mesh_that_does_not_fit_refuses_every_agent(lab):
    lab.serve()
    for agent in lab.agents("--nproc-per-node", 4, "--mesh", "dp=3,tp=4", lab.script("")):
        agent.is_refused("needs 12 devices, but 2 hosts x 4 devices give 8", "--mesh dp=-1,tp=4")


def test_agents_wait_for_the_coordinator_and_its_token_then_say_who_is_missing(lab):
    script = lab.script("")
    a = lab.agent("a", script, nnodes=3)
    a.wait_for(f"can't reach a coordinator at {lab.address}.* Waiting")
    lab.serve()
    a.wait_for(r"waiting for 2 more hosts: 1 of 3 joined \(a\)")
    b = lab.agent("b", script, nnodes=3)
    for agent in (a, b):
        agent.wait_for(r"waiting for 1 more host: 2 of 3 joined \(a, b\)")
    for agent in (lab.agent("c", script, nnodes=3), a, b):
        agent.exits(0)


def test_every_wait_ends(lab):
    script = lab.script("")
    assert "Gave up after 0.5 s" in lab.agent("a", "--join-timeout", 0.5, script).exits(1).err
    assert "can't reach a coordinator" in lab.ask("status").exits(1).err
    lab.serve()
    assert "1 of 2 joined (a)" in lab.agent("a", "--join-timeout", 0.5, script).exits(1).err


@pytest.mark.faults
def test_a_port_that_answers_but_says_nothing_is_given_up_on(lab):
    host, port = lab.address.split(":")
    with socket.create_server((host, int(port))):
        assert "Gave up" in lab.agent("a", "--join-timeout", 1, lab.script("")).exits(1).err


def test_an_interrupted_agent_frees_its_jobs_name_at_once(lab):
    script = lab.script("")
    lab.serve("--host-timeout", 10**6)
    agent = lab.agent("a", script)
    agent.wait_for("waiting for 1 more host")
    agent.signal(signal.SIGINT)
    assert "Traceback" not in agent.exits(130).err
    assert lab.status()["phase"] == "stopped"


@pytest.mark.parametrize("start", [[], ["--no-warm"]], ids=["warm", "cold"])
def test_one_host_needs_no_home_and_opens_no_port_to_the_outside(lab, start):
    script = lab.script("import cues, meshcoord; meshcoord.init(); cues.tell(); cues.wait('seen')")
    agent = lab.meshrun("--nproc-per-node", 2, *start, script, env={"HOME": "/proc/nowhere"})
    agent.wait_for_facts(2)
    sockets = [c for process in lab.living() for c in process.net_connections()]
    listening = {
        c.laddr.ip.removeprefix("::ffff:") for c in sockets if c.status == psutil.CONN_LISTEN
    }
    assert listening == {"127.0.0.1"}
    lab.cue("seen")
    agent.exits(0)


def test_an_embedded_coordinator_takes_other_hosts(lab):
    script = lab.script("import os, cues; cues.tell(world=os.environ['WORLD_SIZE'])")
    first = lab.meshrun("--nnodes", 2, script)
    port = first.wait_for(r"--coordinator \S+:(\d+)")
    second = lab.meshrun("--nnodes", 2, "--coordinator", f"127.0.0.1:{port}", script)
    facts = first.exits(0).facts + second.exits(0).facts
    assert facts == [{"rank": 0, "world": "2"}, {"rank": 1, "world": "2"}]

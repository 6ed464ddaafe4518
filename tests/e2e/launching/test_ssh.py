"""`meshrun --hosts`, through a real sshd on each machine."""

import json
import re
import signal
import sys
from pathlib import Path
from subprocess import check_output

import psutil
import pytest

from tests.support.harness import kill_all, title_of, wait_until
from tests.support.sshd import Sshds

pytestmark = pytest.mark.faults

WAITS = """
    import os, socket, cues
    cues.tell(machine=socket.gethostname(), pid=os.getpid())
    cues.wait("go")
    print("done", os.environ["RANK"])
"""


@pytest.fixture
def cluster(network, lab):
    cluster = Sshds(lab, [network.machine() for _ in range(3)])
    cluster.laptop = network.machine()
    cluster.launch = lambda *line, **settings: lab.meshrun(*line, inside=cluster.laptop, **settings)
    return cluster


def nothing_is_left(lab, cluster):
    wait_until(lambda: not cluster.processes_of_ours(), explain=cluster.processes_of_ours)
    return not list(Path(lab.environment["TMPDIR"]).glob("meshrun-launch-*"))


def agent_of(worker):
    return next(p for p in psutil.Process(worker).parents() if "remote_entry" in str(title_of(p)))


def test_a_job_runs_with_the_users_arguments_and_variables_and_speaks_once(lab, cluster):
    script = lab.script("""
        import os, socket, sys, cues, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        cues.tell(total=int(total), argv=sys.argv[1:], machine=socket.gethostname(), **os.environ)
        print("to stderr", file=sys.stderr)
        dist.barrier()
        sys.exit(7 * (dist.get_rank() == 3))
    """)
    arguments = ["it's", 'a "b" $HOME `id`', "", "--hosts", "line\nbreak", "\udcff"]
    variables = {"NCCL_DEBUG": "a b", "MINE": "1", "SECRET": "2", "LD_LIBRARY_PATH": "/a b"}
    flags = ("--hosts", "node[2,1]", "--nproc-per-node", 2, "--export", "MINE", "--export", "X=a,b")
    launcher = cluster.launch(*flags, "--monitor-interval", 1, script, *arguments, env=variables)
    told = launcher.exits(7).facts
    listed = [cluster.machines[name].namespace for name in ("node2", "node2", "node1", "node1")]
    assert [each["machine"] for each in told] == listed
    for each in told:
        assert (each["total"], each["argv"], each["PWD"]) == (4, arguments, str(lab.folder))
        assert [each.get(name) for name in (*variables, "X")] == ["a b", "1", None, "/a b", "a,b"]
    for once in ("generation 0: mesh dp=4", "generation 0 failed", "error: job", "has no effect"):
        assert launcher.err.count(once) == 1
    assert "rank 3 on host node1 exited with code 7" in launcher.err
    assert len(re.findall("(?m)^to stderr", launcher.err)) == 4
    assert nothing_is_left(lab, cluster)


def test_a_spare_takes_over_from_the_first_host_and_the_user_is_told_once(lab, cluster):
    lab.write("hosts", "root@node1 slots=2\nnode2 slots=2\nnode3 slots=2")
    flags = ("--hostfile", "hosts", "--nnodes", 2, "--on-event", "cat >> told", "--job", "job")
    launcher = cluster.launch(*flags, lab.script(WAITS))
    first = launcher.wait_for_facts(4)[0]
    launcher.wait_for("node3 waits as a spare")
    token = (lab.home / ".config/meshcoord/token").read_text().strip()
    assert not [p for p in psutil.process_iter() if token in " ".join(title_of(p))]
    for machine in (cluster.laptop, cluster.machines["node2"]):
        assert "FACTS" in lab.coordinator("logs", "job", "--rank", 1, inside=machine).exits(0).out

    agent_of(first["pid"]).kill()
    assert launcher.wait_for_facts(8)[1]["machine"] == cluster.machines["node3"].namespace
    lab.cue("go")
    assert "node1: its agent has died" in launcher.exits(0).err
    told = map(json.loads, (lab.folder / "told").read_text().splitlines())
    assert [(e["kind"], e["cause"] and e["cause"]["host"]) for e in told] == [
        ("failure", "node1"),
        ("succeeded", None),
    ]
    assert nothing_is_left(lab, cluster)


def test_ctrl_c_stops_this_job_and_no_other(lab, cluster):
    lab.address = cluster.laptop.at(29400)
    coordinator = lab.serve(inside=cluster.laptop)
    line = ("--hosts", "node1,node2", "--coordinator", lab.address, lab.script(WAITS))
    ours, other = cluster.launch(*line), cluster.launch(*line)
    ours.wait_for_facts(2), other.wait_for_facts(2)
    ours.signal(signal.SIGINT)
    job = re.search(r"job (\S+),", ours.exits(130).err)[1]
    coordinator.wait_for(f"job {job}: stopped: its launcher got SIGINT")
    lab.cue("go")
    assert other.exits(0).out.count("done") == 2
    coordinator.signal(signal.SIGTERM), coordinator.exits(0)
    assert nothing_is_left(lab, cluster)


def test_ctrl_c_leaves_a_snapshot_on_disk_and_a_record(lab, cluster):
    script = lab.script("""
        import time, meshcoord
        session = meshcoord.init(groups=False)
        session.snapshot(7, {"rank": session.rank})
        print("taken")
        time.sleep(600)
    """)
    launcher = cluster.launch(
        "--hosts", "node1,node2", "--job", "job", "--snapshot-dir", "kept", script
    )
    launcher.wait_for("taken", times=2)
    launcher.signal(signal.SIGINT)
    assert launcher.exits(130).err.count("step 7 is on disk") == 1
    assert nothing_is_left(lab, cluster)
    assert " saved " in lab.coordinator("events", "job", inside=cluster.laptop).exits(0).out


def test_a_dropped_connection_loses_no_output_and_ctrl_c_then_leaves_nothing(lab, cluster):
    script = lab.script("""
        import os, cues
        cues.tell(), cues.wait("asleep")
        for number in range(100_000):
            print("line", os.environ["RANK"], number)
        cues.give(f"printed{os.environ['RANK']}"), cues.wait("never")
    """)
    launcher = cluster.launch("--hosts", "node[1-2]", script)
    launcher.wait_for_facts(2)
    launcher.signal_all(signal.SIGSTOP)
    lab.cue("asleep")
    wait_until(lambda: len(list(lab.folder.glob("printed?"))) == 2)
    for ssh in psutil.Process(launcher.pid).children():
        ssh.kill()
    launcher.signal(signal.SIGCONT)
    launcher.wait_for(r"line \d 99999\n", times=2)
    assert "lost the connection" in launcher.wait_for(".*lost the connection")
    assert re.findall(r"line 1 (\d+)\n", launcher.out) == list(map(str, range(100_000)))
    launcher.signal(signal.SIGINT)
    launcher.exits(130)
    assert nothing_is_left(lab, cluster)


def test_a_detached_job_can_be_followed_as_it_says(lab, cluster):
    launcher = cluster.launch(
        "--hosts", "node[1-2]", "--detach", "--job=job", lab.script(WAITS)
    ).exits(0)
    status, logs, wait, _ = (
        line.split()[1:] for line in launcher.out.splitlines() if line.startswith("  coordinator")
    )
    status, logs, wait = (lab.coordinator(*w, inside=cluster.laptop) for w in (status, logs, wait))
    logs.wait_for("FACTS"), status.wait_for("running")
    lab.cue("go")
    assert "succeeded" in wait.exits(0).out
    assert logs.exits(0).out.endswith("done 0\n")
    lab.coordinator("wait", "job", inside=cluster.machines["node2"]).exits(0)
    for process in cluster.processes_of_ours():
        process.terminate()  # The coordinator stays a while, for such late questions.


def test_detach_fails_if_the_agents_do_not_join(lab, cluster):
    flags = ("--hosts", "node1", "--detach", "--coordinator", cluster.laptop.at(29400))
    errors = cluster.launch(*flags, "--join-timeout", 8, lab.script("")).exits(1).err
    assert "can't reach a coordinator" in errors
    assert nothing_is_left(lab, cluster)


def test_a_job_that_has_lost_its_coordinators_host_ends_and_claims_no_success(lab, cluster):
    flags = ("--hosts", "node1,node2", "--on-event", "cat >> told", "--join-timeout", 10)
    launcher = cluster.launch(*flags, lab.script(WAITS))
    launcher.wait_for_facts(2)
    namespace = cluster.machines["node2"].namespace
    kill_all(
        psutil.Process(int(pid)) for pid in check_output(["ip", "netns", "pids", namespace]).split()
    )
    lab.cue("go")
    assert "not every host's workers are known to have finished" in launcher.exits(1).err
    assert json.loads((lab.folder / "told").read_text())["kind"] == "unknown"


def test_each_host_that_cannot_take_part_is_named_with_the_cause(lab, cluster):
    cluster.machines["node1"].drop()
    cluster.servers["node2"].signal(signal.SIGKILL)
    script = lab.script("")
    errors = cluster.launch("--hosts", "node[1-3]", "--join-timeout", 6, script).exits(1).err
    assert re.search(r"node1: (ssh: connect|gave up .* for an answer by ssh)", errors)
    assert re.search(r"node2: ssh: connect .* Connection refused", errors)
    assert "node3" not in errors.partition("error:")[2]

    spared = cluster.launch("--hosts", "node3,node2", "--nnodes", 1, script).exits(0)
    assert "going on without node2" in spared.err
    cluster.launch("--hosts", "node3", "typo.py").is_refused("node3: can't open the script typo.py")
    cluster.launch("--hosts", "node3", "--mesh", "tp=5", script).is_refused(
        "node3: mesh tp=5 needs"
    )
    for change, complaint in (
        ("/nowhere/python", "same Python"),
        (f"{sys.executable} -S", "installed"),
    ):
        ssh = lab.write(
            "other",
            f'#!/bin/bash\nssh $1 "${{2/{sys.executable.replace("/", "?")}/{change}}}"',
            True,
        )
        cluster.launch("--hosts", "node3", "--ssh", f"./{ssh}", script).is_refused(
            "node3: ", complaint
        )
    assert nothing_is_left(lab, cluster)


def test_no_host_is_lost_to_a_jump_host_that_drops_logins(lab, network):
    """Here each sshd allows one pending login, where the default is ten."""
    cluster = Sshds(lab, [network.machine() for _ in range(5)], "MaxStartups 1")
    ssh = f"ssh -T -o 'ProxyCommand {lab.folder}/bin/ssh -W %h:%p node5'"
    flags = ("--hosts", "node[1-4]", "--ssh", ssh, "--join-timeout", 60, "--no-python", "true")
    assert "on 4 hosts" in lab.meshrun(*flags, inside=network.machine()).exits(0).err
    assert "MaxStartups" in cluster.servers["node5"].err


def test_the_check_needs_only_the_list_and_prints_one_table(lab, cluster):
    launcher = cluster.launch("--hosts", "node[1-3]", "--check").exits(0)
    assert re.findall(r"(?m)^(\S+) .* (\S+)$", launcher.out) == [
        ("HOST", "RESULT"),
        *((f"node{n}", "ok") for n in (1, 2, 3)),
    ]
    assert launcher.err.count("all is sound: 3 hosts and 3 links") == 1

    cluster.machines["node3"].drop(f"ip saddr {cluster.machines['node1'].address}")
    launcher = cluster.launch("--hosts", "node[1-3]", "--check").exits(1)
    assert "node1: its link to node3 is bad" in launcher.err
    assert launcher.out.count(" ok\n") == 2
    assert nothing_is_left(lab, cluster)

"""--check and --health-check, with real faults."""

import re
from pathlib import Path

import pytest

from tests.support.harness import is_alive, kill_all, needs_jax, wait_until

faults = pytest.mark.faults


def check(lab, machines):
    flags = ("--check", "--nnodes", len(machines), "--master-addr", machines[0].address)
    return [
        lab.meshrun(*flags, "--node-rank", n, "--host-id", "abcd"[n], inside=machine)
        for n, machine in enumerate(machines)
    ]


def results(agent):
    return dict(re.findall(r"(?m)^(\w) .*  (ok|bad .*)$", agent.out))


@faults
def test_a_cut_link_and_a_throttled_one_are_named_by_both_ends(network, lab):
    a, b, c, d = machines = [network.machine() for _ in range(4)]
    b.drop(f"ip saddr {c.address}")
    d.throttle(a.address, "20mbit")
    agents = check(lab, machines)
    for agent in agents:
        problems = dict(re.findall(r"the link between (. and .) is bad: (.*)", agent.exits(1).err))
        assert problems.keys() == {"b and c", "a and d"}
        assert f"can't connect to {b.address}" in problems["b and c"]
        assert re.match(r"it carries [12]\.\d MiB/s, where", problems["a and d"])
    assert results(agents[0]) == {x: f"bad link to {y}" for x, y in ("ad", "bc", "cb", "da")}
    assert [agent.out for agent in agents[1:]] == [""] * 3


@faults
def test_a_host_whose_every_link_is_slow_is_a_bad_host(network, lab):
    machines = [network.machine() for _ in range(3)]
    machines[2].throttle("0.0.0.0/0", "20mbit")
    found = results(check(lab, machines)[0].exits(1))
    assert (found["a"], found["b"]) == ("ok", "ok")
    assert found["c"].startswith("bad host: its links to")


@pytest.fixture
def slow_cpu(lab):
    """A cgroup with a twentieth of a core."""
    name = f"lab-{lab.environment['TEST_LAB']}"
    folder = Path("/sys/fs/cgroup", "cpu" if Path("/sys/fs/cgroup/cpu").is_dir() else "", name)
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"can't make a cgroup: {error}")
    try:
        limit = next(iter([*folder.glob("cpu.cfs_quota_us"), *folder.glob("cpu.max")]), None)
        if not limit:
            pytest.skip("our cgroup doesn't delegate the cpu controller")
        limit.write_text("5000")
        yield folder / "cgroup.procs"
    finally:
        wait_until(lambda: kill_all(lab.living()) or not (folder / "cgroup.procs").read_text())
        folder.rmdir()


@faults
def test_a_slowed_host_and_one_that_computes_differently_are_named(lab, slow_cpu):
    lab.library(
        "sitecustomize",
        """
        import os, sys
        if os.environ.get("TORCH_IS_FAULTY") and "checker" in sys.orig_argv[-1]:
            import torch
            torch.Tensor.__matmul__ = lambda a, b: torch.mm(a, b) + 1
        """,
    )
    lab.serve()
    # It runs once the checker has imported torch, which would take minutes in there.
    slows = f"test -z \"$SLOW\" || cut -d' ' -f4 /proc/$PPID/stat > {slow_cpu}"
    variables = {"a": {}, "b": {"SLOW": "1"}, "c": {"TORCH_IS_FAULTY": "1"}, "d": {}}
    flags = ("--check", "--health-check", slows)
    agents = [lab.agent(host, *flags, nnodes=4, env=env) for host, env in variables.items()]
    found = results(agents[0].exits(1))
    assert re.fullmatch(r"bad host: device 0 multiplies at \d+% of usual speed", found.pop("b"))
    assert found.pop("c") == "bad host: device 0 computes differently from the majority"
    assert found == {"a": "ok", "d": "ok"}


@faults
@needs_jax
def test_jax_is_checked_with_jax(lab):
    lab.serve()
    lab.library("torch", "raise ImportError")
    first, second = lab.agents("--check", "--runtime", "jax")
    assert results(first.exits(0)) == {"a": "ok", "b": "ok"}
    assert "2 hosts and 1 link" in second.exits(0).err


@pytest.mark.faults
def test_a_host_that_fails_is_set_aside_and_a_spares_check_gives_way_to_its_workers(lab):
    script = lab.script("import os, cues; cues.tell(pid=os.getpid()); cues.wait('go')")
    lab.serve()

    def agent(host, command):
        return lab.agent(host, "--spares", 1, "--health-check", command, script)

    a, b, c = agent("a", "echo ECC errors; exit 3"), agent("b", "true"), agent("c", "true")
    b.wait_for_facts(1), c.wait_for_facts(1)
    b.wait_for("host a is bad: --health-check exited with code 3: ECC errors")
    assert lab.status()["hosts"][2]["state"] == "set_aside"

    d = agent("d", "echo $$ > pid; exec sleep 600")
    pid = int(
        wait_until(lambda: (lab.folder / "pid").exists() and (lab.folder / "pid").read_text())
    )
    lab.ask("drain", "job", "c").exits(0)
    d.wait_for_facts(1)
    wait_until(lambda: not is_alive(pid))
    lab.cue("go")
    assert [len(each.exits(0).facts) for each in (a, b, d)] == [0, 2, 1]

"""Hosts whose versions, script or settings differ."""

import re

import pytest

pytestmark = pytest.mark.frameworks(False)


def test_the_odd_host_is_named_though_it_joined_first_and_no_secret_travels(lab):
    script, other = lab.script(""), lab.write("edited.py", "pass")
    (lab.folder.parent / "site-packages/torch-1.0.dist-info").mkdir()
    coordinator = lab.serve()
    secrets = ("--key=hunter2", "--Pass", "-hunter2", "--lr", "1", "model.size=hunter2")
    odd = lab.agent("a", other, *secrets, nnodes=3, env={"NCCL_DEBUG": "hunter2"})
    odd.wait_for("waiting for 2 more hosts")
    usual = [
        lab.agent(name, script, "--Pass", "x", "--lr", "1", nnodes=3, env={"PYTHONPATH": ""})
        for name in "bc"
    ]
    for agent in (odd, *usual):
        *hashed, version = re.findall(r"warning: (.*)", agent.exits(0).err)
        assert hashed == [
            "NCCL_DEBUG differs: it is set on a, but not on b, c",
            "the script's --Pass differs between a and b, c",
            "the script's --key differs: it is set on a, but not on b, c",
            "the script's model.size differs: it is set on a, but not on b, c",
            "the script differs between a and b, c",
        ]
        assert re.fullmatch(r"torch differs: 1.0 on a, but \S+ on b, c", version)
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


def test_a_clock_that_is_minutes_off_is_warned_of(lab):
    script = lab.script("")
    slow = "import time; now = time.time; time.time = lambda: now() - 420; import runpy"
    lab.serve()
    flags = ("--coordinator", lab.address, "--job", "job", "--nnodes", 2, "--host-id", "b", script)
    b = lab.python("-c", f"{slow}; runpy.run_module('meshcoord', run_name='__main__')", *flags)
    for agent in (lab.agent("a", script), b):
        assert re.findall("the clock on (.*) the coordinator's", agent.exits(0).err) == [
            "b is 7 min behind"
        ]

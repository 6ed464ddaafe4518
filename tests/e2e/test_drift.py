"""Hosts whose versions, script or settings differ."""

import re


def test_the_odd_host_is_named_though_it_joined_first_and_no_secret_travels(lab):
    script, other = lab.script(""), lab.write("edited.py", "pass")
    (lab.folder.parent / "site-packages/torch-1.0.dist-info").mkdir()
    coordinator = lab.serve()
    odd = lab.agent("a", other, "--key=hunter2", nnodes=3, env={"NCCL_DEBUG": "hunter2"})
    odd.wait_for("waiting for 2 more hosts")
    usual = [lab.agent(name, script, nnodes=3, env={"PYTHONPATH": ""}) for name in "bc"]
    for agent in (odd, *usual):
        warnings = re.findall(
            r"warning: (.*) differs?: (\S+) on a, but (\S+) on b, c", agent.exits(0).err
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

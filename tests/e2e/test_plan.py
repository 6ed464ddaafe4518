"""`coordinator plan`."""

import json
import re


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
        rank.update(pid=None, called_init=None, state="waiting")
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

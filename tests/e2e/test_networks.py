"""Hosts in network namespaces of their own."""

import pytest

from tests.harness import is_alive, wait_until

pytestmark = pytest.mark.faults

TRAINS = """
    import os, time, cues, meshcoord, torch, torch.distributed as dist
    with meshcoord.init() as s:
        cues.tell(pid=os.getpid(), generation=s.generation, master=os.environ["MASTER_ADDR"])
        done = torch.zeros(1)
        while not done:
            done += os.path.exists("finish")
            dist.all_reduce(done)
            s.step()
            time.sleep(0.02)
"""


def serve(lab, machine, *flags):
    lab.address = machine.at(29400)
    return lab.serve(*flags, inside=machine)


@pytest.mark.parametrize("runtime", ["torch", "jax"])
def test_a_host_that_cannot_reach_the_rendezvous_names_both_ends(network, lab, runtime):
    hub, one, two = (network.machine() for _ in range(3))
    one.drop(f"ip saddr {two.address}")
    serve(lab, hub)
    flags = ("--runtime", runtime, "--no-warm", lab.script("import cues; cues.wait('never')"))
    for agent in (lab.agent("a", *flags, inside=one), lab.agent("b", *flags, inside=two)):
        ends = f"from {two.address}, it can't reach host a at {one.address}:"
        assert f"host b could not run its workers: {ends}" in agent.exits(1).err


def test_a_blip_costs_nothing_and_a_host_that_is_cut_off_comes_back_as_a_spare(network, lab):
    hub, *machines = (network.machine() for _ in range(4))
    script = lab.script(TRAINS)
    serve(lab, hub, "--host-timeout", 12)
    a, b = (lab.agent(h, script, inside=m) for h, m in zip("ab", machines, strict=False))
    a.wait_for_facts(1)
    [old] = b.wait_for_facts(1)
    machines[1].drop()
    wait_until(lambda: "unreachable" in lab.ask("status", "job", inside=hub).exits(0).out)
    machines[1].mend()
    wait_until(lambda: "unreachable" not in lab.ask("status", "job", inside=hub).exits(0).out)
    assert len(a.facts) == 1

    c = lab.agent("c", script, inside=machines[2])
    c.wait_for("as a spare")
    machines[1].drop()
    assert c.wait_for_facts(1)[0]["rank"] == 1
    assert is_alive(old["pid"])
    machines[1].mend()
    b.wait_for("b waits as a spare")
    assert not is_alive(old["pid"])
    lab.cue("finish")
    for agent in (a, b, c):
        assert "host b was lost: no contact for 12 s" in agent.exits(0).err

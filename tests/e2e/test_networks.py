"""Hosts in network namespaces of their own."""

import signal

import pytest

from tests.support.etcd import Etcd
from tests.support.harness import is_alive, needs_jax, wait_until

pytestmark = pytest.mark.faults

TRAINS = """
    import os, time, cues, meshcoord, torch, torch.distributed as dist
    with meshcoord.init() as s:
        cues.tell(pid=os.getpid(), generation=s.generation)
        done, meetings = False, 1
        while not done:
            cued = torch.tensor([os.path.exists(cue) for cue in ("finish", f"meet-{meetings}")])
            dist.all_reduce(cued := cued.int())
            done, meet = cued
            if meet:
                s.barrier()
                meetings += 1
                cues.tell(pid=os.getpid(), generation=s.generation)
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
    serve(lab, hub, "--host-timeout", 16)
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
        assert "host b was lost: no contact for 16 s" in agent.exits(0).err


def test_training_outlives_every_fault_of_the_coordinators_and_of_etcd(network, lab):
    stores, hubs, hosts = ([network.machine() for _ in range(count)] for count in (3, 2, 3))
    etcd, script = Etcd(lab, stores), lab.script(TRAINS)
    lab.address = ",".join(hub.at(29400) for hub in hubs)

    def coordinator(number):
        return lab.serve("--listen", "0.0.0.0:29400", "--store", etcd.url(), inside=hubs[number])

    def all_is_well():
        """The leader knows both hosts, and a barrier gets through it."""
        lab.cue(f"meet-{(meetings := len(a.facts))}")
        for agent in (a, b):
            assert agent.wait_for_facts(meetings + 1)[-1] == agent.facts[0]
        wait_until(
            lambda: lab.ask("status", "job", inside=hosts[2]).exits(0).out.count("2 initialized")
        )

    first, second = coordinator(0), coordinator(1)
    second.wait_for(f"standing by, as {hubs[0].at(29400)} leads")
    a, b = (lab.agent(h, script, inside=m) for h, m in zip("ab", hosts, strict=False))
    a.wait_for_facts(1), b.wait_for_facts(1)

    first.signal(signal.SIGKILL)
    second.wait_for("leading")
    all_is_well()

    first = coordinator(0)
    second.signal(signal.SIGSTOP)
    first.wait_for("leading")
    all_is_well()
    second.signal(signal.SIGCONT)
    second.wait_for("so we stand by")
    all_is_well()

    # The leader's agents can still reach it, and it can't learn that it has been replaced.
    hubs[0].drop(f"ip saddr {{ {', '.join(store.address for store in stores)} }}")
    second.wait_for("leading", times=2)
    all_is_well()
    hubs[0].mend()
    first.wait_for("so we stand by")

    etcd.kill(0)
    all_is_well()
    etcd.kill(1, 2)
    wait_until(
        lambda: "can't use etcd://" in lab.ask("status", "job", inside=hosts[2]).exits(0).out
    )
    etcd.start(0, 1, 2)
    all_is_well()

    c = lab.agent("c", script, inside=hosts[2])
    c.wait_for("as a spare")
    hosts[1].drop()
    heir = c.wait_for_facts(1)[0]
    assert (heir["rank"], heir["generation"]) == (1, 1)
    lab.cue("finish")
    a.exits(0), c.exits(0)


@pytest.mark.parametrize("runtime", ["torch", pytest.param("jax", marks=needs_jax)])
@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_a_host_is_known_by_the_interface_that_reaches_the_coordinator(network, lab, ipv6, runtime):
    # The first interface of each host leads to a switch that the other host isn't on.
    one, two = (network.machine(switches=(5, number), ipv6=ipv6) for number in range(2))
    script = lab.script(f"""
        import os, cues, meshcoord, {runtime}
        with meshcoord.init():
            cues.tell(master=os.environ["MASTER_ADDR"])
    """)
    meeting = {"MASTER_ADDR": one.address, "MASTER_PORT": "29400"}
    agents = [
        lab.meshrun("--nnodes", 2, "--node-rank", rank, script, inside=machine, env=meeting)
        for rank, machine in enumerate((one, two))
    ]
    for agent in agents:
        assert agent.exits(0).facts[0]["master"] == one.address

"""Links that break, between real agents and a real coordinator."""

import contextlib
import signal
import time

import pytest

from tests.support.harness import free_port, wait_until
from tests.support.proxy import Proxy

pytestmark = pytest.mark.faults

ALL_REDUCES = """
    import os, time, cues, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    cues.tell(pid=os.getpid())
    while True:
        dist.all_reduce(finish := torch.tensor(int(os.path.exists("finish"))))
        if finish:
            break
        time.sleep(0.02)
    dist.destroy_process_group()
"""
LEFT_ALONE = "Nothing could take over, so the workers are left alone"


def finish_undisturbed(lab, agents):
    lab.cue("finish")
    assert [len(agent.exits(0).facts) for agent in agents] == [1, 1]
    assert not any("generation 1" in agent.err for agent in agents)


@pytest.mark.parametrize("cut", ["the coordinator", "a host"])
def test_a_cut_link_ends_no_worker_if_nothing_could_take_over(network, lab, cut):
    hub, *machines = (network.machine() for _ in range(4))
    lab.address, script = hub.at(29400), lab.script(ALL_REDUCES)
    coordinator = lab.serve("--host-timeout", 4, inside=hub)
    agents = [lab.agent(h, script, inside=m) for h, m in zip("ab", machines, strict=False)]
    for agent in agents:
        agent.wait_for_facts(1)
    if cut == "the coordinator":
        lab.agent("c", script, inside=machines[2]).wait_for("as a spare")
    (broken := hub if cut == "the coordinator" else machines[1]).drop()
    coordinator.wait_for(LEFT_ALONE)
    assert "as nothing could take over" in lab.ask("status", "job", inside=hub).exits(0).out
    broken.mend()
    wait_until(lambda: "unreachable" not in lab.ask("status", "job", inside=hub).exits(0).out)
    finish_undisturbed(lab, agents)


@contextlib.contextmanager
def behind_proxy(lab):
    with contextlib.closing(Proxy(lab.address)) as proxy:
        yield proxy, ("--coordinator", proxy.address)


def test_a_proxy_that_is_down_ends_no_worker(lab):
    coordinator = lab.serve("--host-timeout", 2)
    with behind_proxy(lab) as (proxy, flags):
        agents = lab.agents(*flags, lab.script(ALL_REDUCES))
        for agent in agents:
            agent.wait_for_facts(1)
        proxy.is_up = False
        proxy.close_connections()
        coordinator.wait_for(LEFT_ALONE)
        proxy.is_up = True
        finish_undisturbed(lab, agents)


def test_a_proxy_that_recycles_connections_leaves_the_hang_timeout_on(lab):
    script = lab.script("""
        import cues, meshcoord
        with meshcoord.init(groups=False) as s:
            s.step()
            cues.tell()
            cues.wait("never")
    """)
    lab.serve()
    with behind_proxy(lab) as (proxy, flags):
        agent = lab.agent("a", *flags, "--no-warm", "--hang-timeout", 3, script, nnodes=1)
        agent.wait_for_facts(1)
        for _ in range(30):
            if agent.popen.poll() is None:
                proxy.close_connections()
                time.sleep(1)
        assert agent.popen.poll() == 1
        assert "hung: no step for 3 s" in agent.err


def test_peers_give_up_when_the_host_that_embeds_the_coordinator_falls_silent(lab):
    flags = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    script = lab.script("import cues; cues.tell(); cues.wait('never')")
    a, b = (
        lab.meshrun(*flags, "--node-rank", rank, "--join-timeout", 8, "--no-warm", script)
        for rank in (0, 1)
    )
    a.wait_for_facts(1), b.wait_for_facts(1)
    a.signal_all(signal.SIGSTOP)
    try:
        assert "its coordinator has been out of contact for 8 s" in b.exits(1).err
    finally:
        a.signal_all(signal.SIGKILL)


@pytest.mark.torch
@pytest.mark.parametrize("wrapper", [[], ["--no-python", "sh", "-c", 'python "$0"; exit $?']])
def test_a_rank_that_leaves_early_is_the_cause_however_slowly_it_exits(lab, wrapper):
    script = lab.script("""
        import atexit, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        atexit.register(time.sleep, 7)
    """)
    agent = lab.meshrun("--host-id", "a", "--nproc-per-node", 2, *wrapper, script).exits(1)
    assert "rank 1 on host a exited with code 0, while the others still needed it" in agent.err

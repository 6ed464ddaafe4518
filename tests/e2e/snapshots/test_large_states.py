"""States whose copies take many steps, between machines whose links are slow."""

import signal

import pytest

pytestmark = pytest.mark.faults

# 36 MiB, which differ between the ranks. At step 12 it pauses, as for an evaluation.
SCRIPT = """
    import time, cues, meshcoord, torch

    session = meshcoord.init(groups=False)
    weight = torch.rand(9 * 2**20, generator=torch.manual_seed(session.rank)).requires_grad_()
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], lr=1)
    kept = session.restore(state := {"weight": weight, "optimizer": optimizer})
    if kept:
        raise SystemExit(cues.tell(step=kept.step, mean=weight.mean().item()))
    for step in range(1, 13):
        time.sleep(0.05), session.barrier(), optimizer.step()
        session.snapshot(step, state, wait=False)
        step == 12 and (print("paused"), cues.wait("go"))
        session.step(step)
    while not session.should_stop:
        time.sleep(0.05), session.step(12)
"""
# It knows of the stop before its last snapshot, and changes its weights at once after that.
LAST = """
    import os, signal, time, cues, meshcoord, torch

    session = meshcoord.init(groups=False)
    weight = torch.zeros(2**23, requires_grad=True)
    state = {"weight": weight, "optimizer": torch.optim.SGD([weight], lr=1)}
    session.step(0), os.kill(os.getpid(), signal.SIGTERM)
    while not session.should_stop:
        time.sleep(0.05), session.step(0)
    session.snapshot(1, state, wait=False)
    weight.data.fill_(1)
    cues.tell(step=session.restore(state).step, most=weight.max().item())
"""


def test_the_last_snapshot_before_a_stop_waits(lab):
    agent = lab.meshrun(lab.script(LAST))
    assert agent.wait_for_facts(1) == [{"rank": 0, "step": 1, "most": 0}]


def test_a_drain_loses_no_step_though_snapshots_are_left_out_for_a_slow_copy(lab, network):
    machines = [network.machine(switches=(0, 1)) for _ in range(3)]
    lab.address = machines[0].at(29400)
    lab.serve(inside=machines[0])
    flags = ("--spares", 1, "--snapshot-addr", "eth1", lab.script(SCRIPT))
    for machine in machines:
        machine.limit_link("200mbit", "eth1")
    a, b, c = (lab.agent(h, *flags, inside=m) for h, m in zip("abc", machines, strict=True))
    a.wait_for("paused"), b.wait_for("paused")
    b.signal(signal.SIGTERM)
    lab.cue("go")
    told = a.exits(0).facts + c.exits(0).facts
    assert [(each["step"], round(each["mean"], 1)) for each in told] == [(12, -11.5)] * 2
    sent = lab.start("cat", "/sys/class/net/eth1/statistics/tx_bytes", inside=machines[1])
    assert int(sent.exits(0).out) > 36 * 2**20


@pytest.mark.frameworks(False)
@pytest.mark.parametrize("name", ["eth9", "192.0.2.1", ""])
def test_an_address_that_isnt_this_hosts_is_refused(lab, name):
    lab.meshrun("--snapshot-addr", name, lab.script("")).is_refused("It has lo (127.0.0.1)")

"""What a job is said to have come to, where part of the truth is out of sight."""

import signal

import pytest

pytestmark = [pytest.mark.faults, pytest.mark.frameworks(False)]

STOPS = """
    import time, cues, meshcoord
    with meshcoord.init() as session:
        session.step(), cues.tell(seed=session.decide("seed", time.time))
        while not session.should_stop:
            session.step(), time.sleep(0.01)
"""


def test_with_no_coordinator_no_host_claims_that_a_job_of_several_has_succeeded(lab):
    script = lab.script(
        "import os, cues; cues.tell(), cues.wait('go'), exit(int(os.environ['RANK']))"
    )
    coordinator, agents = lab.serve(), lab.agents("--join-timeout", 5, script)
    first, second = sorted(agents, key=lambda agent: agent.wait_for_facts(1)[0]["rank"])
    coordinator.signal(signal.SIGKILL)
    lab.cue("go")
    assert "can't tell whether the job succeeded" in first.exits(1).err
    assert "rank 1 on host" in second.exits(1).err


@pytest.mark.frameworks(True)
def test_a_preemption_of_every_host_is_a_stop(lab):
    lab.serve()
    agents = lab.agents(lab.script(STOPS))
    for agent in agents:
        agent.wait_for_facts(1)
    for agent in agents:
        agent.signal(signal.SIGTERM)
    assert not any("warning" in agent.exits(143).err for agent in agents)
    assert "stopped: every host was signalled" in lab.ask("wait", "job").exits(3).out


@pytest.mark.frameworks(True)
def test_hosts_that_had_to_choose_their_own_steps_report_no_clean_stop(lab):
    coordinator, agents = lab.serve(), lab.agents(lab.script(STOPS))
    for agent in agents:
        agent.wait_for_facts(1)
    coordinator.signal(signal.SIGKILL)
    for agent in agents:
        agent.signal(signal.SIGTERM)
    for agent in agents:
        assert "did not stop cleanly" in agent.exits(143).err
        assert "perhaps at another step" in agent.err


@pytest.mark.frameworks(True)
def test_a_relaunch_says_whose_decided_values_it_gets(lab):
    lab.serve("--host-timeout", 1)
    old = lab.agents(lab.script(STOPS))
    told = old[0].wait_for_facts(1)[0]["seed"]
    (spare := lab.agent("c", "train.py")).wait_for("spare")
    for agent in old:
        agent.signal(signal.SIGKILL)
    spare.wait_for("waiting for 2 hosts")
    new = lab.agent("a", "train.py")
    assert new.wait_for_facts(1)[0]["seed"] == told
    assert "an earlier run of job job, and gets the values that it has decided: seed." in new.err
    assert not any("earlier run" in agent.err for agent in (*old, spare))

"""The released commit's agents with today's coordinator, and the other way round."""

import os
import re
import signal
import subprocess

import pytest

from meshcoord_protocol.version import OURS
from tests.support.harness import ROOT, wait_until

pytestmark = pytest.mark.faults

RELEASE = "68effc9"
OLD, NEW = re.escape("meshcoord 0.1.0 (protocol 1)"), re.escape(str(OURS))
COMPLAINTS = {
    "agent": f"the agent is {OLD}, but the coordinator is {NEW}. Upgrade the agent",
    "coordinator": f"the agent is {NEW}, but the coordinator is {OLD}. Upgrade the coordinator",
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The variables that put the release's packages before ours."""
    folder = tmp_path_factory.mktemp("release")
    parts = ["agent", "client", "common", "coordinator", "protos"]
    archive = subprocess.run(["git", "archive", RELEASE, *parts], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy lacks the released commit")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return {"PYTHONPATH": os.pathsep.join(str(folder / part) for part in parts)}


@pytest.mark.parametrize("old", COMPLAINTS)
def test_a_new_launch_is_refused_with_both_versions(lab, release, old):
    coordinator = lab.serve(env=release if old == "coordinator" else {})
    script, theirs = lab.script("print('ran')"), release if old == "agent" else {}
    agent = lab.agent("a", "--no-warm", script, nnodes=1, env=theirs).is_refused()
    assert re.search(COMPLAINTS[old], agent.err)
    assert agent.out == ""
    assert lab.ask("status", env={} if theirs else release).exits(0).out == "No jobs.\n"
    if old == "coordinator":
        lab.ask("status").is_refused("is meshcoord 0.1.0 (protocol 1), but we are")
    else:
        coordinator.wait_for(f"job job: an agent at 127.0.0.1 was turned away: {COMPLAINTS[old]}")


@pytest.mark.parametrize("old", COMPLAINTS)
def test_workers_go_on_when_their_coordinator_changes_its_version(lab, release, old):
    script = lab.script("import cues; print('working'); cues.wait('finish'); print('finished')")
    first, second = (release, {}) if old == "agent" else ({}, release)
    coordinator = lab.serve(env=first)
    agent = lab.agent("a", "--no-warm", script, nnodes=1, env=first)
    agent.wait_for("working")
    coordinator.signal(signal.SIGKILL)
    coordinator.exits(-signal.SIGKILL)
    store = "sqlite:jobs.db" if old == "agent" else "sqlite:other.db"
    lab.serve("--store", store, "--host-timeout", 1, env=second)
    agent.wait_for(f"{COMPLAINTS[old]}.* The workers go on")
    if old == "agent":
        lab.status(until=lambda status: status["hosts"][0]["state"] != "active")
        with lab.client() as client:
            wait_until(lambda: any("0.1.0" in event["message"] for event in client.events("job")))
    lab.cue("finish")
    agent.wait_for("finished")


def test_a_script_with_the_released_client_is_named_by_its_agent(lab, release):
    script = lab.script(f"""
        import sys
        sys.path[:0] = {release["PYTHONPATH"].split(os.pathsep)}
        import meshcoord
        meshcoord.init(groups=False)
    """)
    agent = lab.meshrun("--no-warm", script).exits(1)
    assert re.search(f"rank 0 has imported {OLD}, but its agent is {NEW}", agent.err)

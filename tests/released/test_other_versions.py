"""The released commit's agents with today's coordinator, and the other way round."""

import os
import signal
import subprocess

import pytest

from meshcoord_protocol.v1 import agent_pb2, storage_pb2
from tests.released.test_released import HERE
from tests.support.harness import ROOT

RELEASE = "1b9d22e"
SCRIPT = """
    import os, time, cues, meshcoord
    with meshcoord.init(groups=False) as s:
        seed = s.decide("seed", os.getpid)
        s.barrier()
        if (s.generation, s.rank) == (0, 3):
            raise ValueError("bad batch")
        for step in range(10**6):
            s.step(step)
            if step == 1:
                print("stepping", s.generation)
            if s.should_stop or os.path.exists("finish"):
                cues.tell(generation=s.generation, step=step, seed=seed)
                break
            time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A PYTHONPATH that puts the release's packages before ours."""
    folder, parts = tmp_path_factory.mktemp("release"), ["agent", "client", "coordinator", "protos"]
    archive = subprocess.run(["git", "archive", RELEASE, *parts], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks commit {RELEASE}: {archive.stderr.decode()}")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return os.pathsep.join(str(folder / part) for part in parts)


@pytest.mark.faults
@pytest.mark.parametrize("released", ["agents", "one agent", "coordinator"])
def test_a_job_of_two_versions_fails_restarts_and_finishes(lab, release, released):
    def start(package, *arguments, is_old):
        if not is_old:
            return (lab.meshrun if package == "agent" else lab.coordinator)(*arguments)
        # Only the release has these modules.
        module = {"agent": "meshcoord_agent.voice", "coordinator": "meshcoord_protocol.board"}
        code = f"import {module[package]}; from meshcoord_{package}.cli import main; main()"
        return lab.python("-c", code, *arguments, env={"PYTHONPATH": release})

    def serve():
        flags = ("--listen", lab.address, "--store", "sqlite:jobs.db")
        coordinator = start("coordinator", "serve", *flags, is_old=released == "coordinator")
        coordinator.wait_for("listening on")
        return coordinator

    def agent(host):
        flags = ("--coordinator", lab.address, "--job=job", "--nnodes=2", f"--host-id={host}")
        more = ("--no-warm", "--nproc-per-node=2", "--max-restarts=1", "train.py")
        is_old = released == "agents" or (released, host) == ("one agent", "a")
        return start("agent", *flags, *more, is_old=is_old)

    lab.script(SCRIPT)
    coordinator, a, b = serve(), agent("a"), agent("b")
    for each in (a, b):
        each.wait_for("rank 3 on host b raised ValueError: bad batch")
        each.wait_for("stepping 1", times=2)
    coordinator.signal(signal.SIGKILL)
    coordinator.exits(-signal.SIGKILL)
    serve()
    c = agent("c")
    c.wait_for("as a spare")
    lab.status(until=lambda status: all(host["state"] != "unreachable" for host in status["hosts"]))

    b.signal(signal.SIGTERM)
    b.exits(128 + signal.SIGTERM)
    a.wait_for("stepping 2", times=2), c.wait_for("stepping 2", times=2)
    lab.cue("finish")
    facts = a.exits(0).facts + b.facts + c.exits(0).facts
    assert len({each["step"] for each in facts if each["generation"] == 1}) == 1
    assert len({each["seed"] for each in facts}) == 1
    assert lab.status()["restarts"] == 1


def enum_values(message, seen):
    if message not in seen:
        seen.add(message)
        for field in message.fields:
            if field.enum_type:
                yield from (f"{value.name} = {value.number}" for value in field.enum_type.values)
            if field.message_type:
                yield from enum_values(field.message_type, seen)


@pytest.mark.parametrize("message", [agent_pb2.CoordinatorMessage, storage_pb2.Record])
def test_no_enum_value_is_sent_or_stored_that_the_release_does_not_know(message):
    """A released agent ends its workers when it meets one. Add a field instead."""
    sent = set(enum_values(message.DESCRIPTOR, set()))
    assert sent
    assert sent - set((HERE / "names.txt").read_text().splitlines()) == set()

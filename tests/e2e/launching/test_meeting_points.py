"""Agents that meet through a shared file or through etcd, as torchrun's can."""

import signal

import pytest

from tests.support.etcd import Etcd

TELLS = "import os, cues; cues.tell(world=os.environ['WORLD_SIZE']); cues.wait('go')"


@pytest.fixture(params=["file", pytest.param("etcd-v2", marks=pytest.mark.faults)])
def flags(request, lab):
    if request.param == "file":
        return "--rdzv-backend=c10d", "--rdzv-conf=store_type=FILE", "--rdzv-endpoint=shared"
    lab.environment["ETCD_ENABLE_V2"] = "true"
    return "--rdzv-backend=etcd-v2", f"--rdzv-endpoint={Etcd(lab).endpoints[0]}"


@pytest.mark.faults
def test_they_meet_again_after_a_launch_that_ended_and_after_one_that_was_killed(lab, flags):
    line = ("--nnodes", 2, "--local-addr", "127.0.0.1", *flags, lab.script(TELLS))
    killed = lab.meshrun(*line)
    killed.wait_for("waiting for 1 more host")
    killed.signal(signal.SIGKILL)
    lab.cue("go")
    for _ in range(2):
        agents = [lab.meshrun(*line) for _ in range(2)]
        told = [agent.exits(0).facts[0] for agent in agents]
        assert sorted((each["rank"], each["world"]) for each in told) == [(0, "2"), (1, "2")]


def test_an_etcd_without_the_old_api_is_named(lab):
    lab.environment["ETCD_ENABLE_V2"] = "false"
    flags = ("--nnodes", 2, "--rdzv-backend", "etcd", "--rdzv-endpoint", Etcd(lab).endpoints[0])
    lab.meshrun(*flags, lab.script("")).is_refused("--enable-v2")

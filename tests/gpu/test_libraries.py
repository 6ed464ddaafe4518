"""Unmodified scripts that crash and go on from snapshots, against undisturbed runs by torchrun."""

import json
import re

import pytest

from tests.chaos.libraries import run
from tests.gpu.jobs import Jobs, needs_gpu
from tests.support.harness import scratch_lab

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param("trainer wide fp16 accumulation", marks=needs_gpu),
        "trainer bf16 evaluation workers",
        "trainer wide compiled",
        pytest.param("lightning wide fp16 workers", marks=needs_gpu),
        "lightning wide fsdp2",
    ],
)
def test_a_crash_changes_nothing_in(jobs, patience, case, record_property):
    """That is, no weight, logged loss, learning rate, evaluation or save."""
    jobs.lab.write("crashes", json.dumps([["step", 11]]))
    flags = ("--max-restarts", 1, "--snapshot-every", 1)
    agents = jobs.launch(*flags, *run.prepare(jobs.lab, case))
    with scratch_lab(sweep=True) as other:
        for torchrun in Jobs(other).launch_with_torchrun(*run.prepare(other, case)):
            torchrun.exits(0)
        agents[0].wait_for("generation 1: mesh")
        said = "".join(agent.exits(0).err for agent in agents)
        assert run.history(jobs.lab) == run.history(other)
    [repeated] = run.repeated(jobs.lab)
    record_property("steps repeated", repeated)
    assert repeated <= 2
    assert not re.findall(r"mesh(?:coord|run): warning: .*", said)

"""Real training with no checkpoint on disk: the short version of `run.py`, and changes of mesh."""

from random import Random

import pytest

from tests.chaos.snapshots.run import FAULTS, Job, play
from tests.support.harness import LONG_LAST_CALL, needs_jax

pytestmark = pytest.mark.faults
JAX = pytest.param("jax", marks=[needs_jax, pytest.mark.long])


@pytest.mark.parametrize(
    ("style", "faults"),
    [
        ("ddp", ["kill a worker", "kill the coordinator and a worker"]),
        pytest.param("fsdp2_tp", ["die in the copy", "kill a host"], marks=pytest.mark.long),
        pytest.param("jax", ["kill a worker"], marks=[needs_jax, pytest.mark.long]),
    ],
)
def test_few_steps_are_repeated_and_the_end_is_bit_equal(lab, style, faults):
    costs, is_equal = play(lab, style, faults, Random(0))
    assert all(0 <= cost <= FAULTS[fault] for fault, cost in zip(faults, costs, strict=True)), costs
    assert is_equal


def steps_lost(job, generation):
    """By the generation before, once this one has restored the very state that that had."""
    step, digest = job.start_of(generation)
    assert digest in {each["digest"] for each in job.facts("step") if each["step"] == step}
    job.lab.status(until=lambda status: status["progress"] and status["progress"]["step"] > step)
    return job.last_step(generation - 1) - step


@pytest.mark.parametrize("style", ["fsdp2", JAX])
def test_the_state_follows_the_job_as_it_shrinks_and_grows(lab, style):
    job = Job(lab, style, LONG_LAST_CALL, nnodes="1:2", arguments=["--digests"])
    job.inject("kill a host", job.protected(0)["ranks"][0])
    assert steps_lost(job, 1) <= 2
    assert lab.status()["mesh"] == {"dp": 2}
    job.add_host()
    assert steps_lost(job, 2) == 0
    assert lab.status()["mesh"] == {"dp": 4}
    if style == "fsdp2":
        assert (
            "since they differed between ranks, or weren't saved: loader;"
            in job.agents["h1"].err + job.agents["h0"].err
        )
        lab.ask("restart", "job", "--mesh", "dp=-1,tp=2").exits(0)
        assert steps_lost(job, 3) == 0
        assert lab.status()["mesh"] == {"dp": 2, "tp": 2}

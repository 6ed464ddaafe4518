"""The short version of `make chaos`."""

import pytest

from tests.chaos import stalls
from tests.chaos.run import Round, storm
from tests.support.harness import needs_jax

pytestmark = pytest.mark.faults


TORCH = [
    Round("raise", "kill coordinator", overlaps=True),
    Round("kill host"),
    Round("return", "restore backup"),
    Round("segfault"),
    Round("preempt host", "recycle"),
    Round("exit"),
]
JAX = [Round("kill"), Round("freeze host"), Round("raise", "cut link"), Round("full disk")]


@pytest.mark.long
@pytest.mark.parametrize(
    ("runtime", "rounds"),
    [("torch", TORCH), pytest.param("jax", JAX, marks=needs_jax)],
)
def test_every_verdict_is_right_and_the_loss_is_unchanged(lab, runtime, rounds):
    assert storm(lab, runtime, rounds, seed=1).wrong == []


HANGS = ["hold the GIL", "suspend", "mismatch", "lock", "spin", "read"]
FIRST, *OTHERS = zip(stalls.STYLES, HANGS, strict=True)


@pytest.mark.parametrize(
    ("style", "hang"), [FIRST, *(pytest.param(*each, marks=pytest.mark.long) for each in OTHERS)]
)
def test_a_slow_rank_and_a_stuck_one_are_named(lab, style, hang):
    faults = [stalls.Fault("slow", 2, slowdown=1.4), stalls.Fault(hang, 3)]
    assert [said for is_right, said in stalls.play(lab, style, faults) if not is_right] == []

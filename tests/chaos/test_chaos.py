"""The short version of `make chaos`."""

import pytest

from tests.chaos.run import storm
from tests.support.harness import needs_jax

pytestmark = pytest.mark.faults


@pytest.mark.parametrize(
    ("runtime", "kinds"),
    [
        ("torch", ["raise", "kill host", "return", "segfault", "preempt host", "exit"]),
        pytest.param("jax", ["kill", "freeze host", "raise", "return"], marks=needs_jax),
    ],
)
def test_every_verdict_is_right_and_the_loss_is_unchanged(lab, runtime, kinds):
    assert storm(lab, runtime, kinds, seed=1) == []

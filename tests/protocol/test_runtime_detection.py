import pytest

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.rules.runtime_detection import runtime_of


@pytest.mark.parametrize(
    ("packages", "runtime"),
    [("numpy", None), ("torch numpy", "torch"), ("flax", "jax"), ("jax torch torch_xla", "xla")],
)
def test_the_packages_tell_the_runtime(packages, runtime):
    assert runtime_of(packages.split(), "which?") == runtime


def test_torch_with_a_library_for_jax_is_ambiguous():
    with pytest.raises(UsageError, match="which"):
        runtime_of(["torch", "optax"], "which?")

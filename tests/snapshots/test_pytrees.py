"""The static data of JAX's pytree nodes: what training has changed, and what an edit has."""

import pytest

from tests.support.one_process import run

struct = pytest.importorskip("flax.struct")
optax = pytest.importorskip("optax")


@struct.dataclass
class Training:
    epoch: int = struct.field(pytree_node=False)
    clip: float = struct.field(pytree_node=False)
    optimizer: object = struct.field(pytree_node=False)


@pytest.mark.parametrize("rate", [0.1, 0.001])
def test_what_training_changed_comes_back_or_gives_none_and_an_edit_stays(rate):
    def script(worker):
        kept = worker.restore({"training": Training(0, worker.generation, optax.sgd(0.1))})
        if not worker.generation:
            worker.snapshot(1, {"training": Training(4, 0, optax.sgd(rate))})
            worker.crash()
        got = kept and (kept.state["training"].epoch, kept.state["training"].clip)
        assert got == ((4, 1) if rate == 0.1 else None)

    assert ("training had got static data" in run(script).said) == (rate != 0.1)

"""`launch()`, from a script that has no __main__ guard, as in a notebook."""

import signal

import pytest

from meshcoord._launch.launch import _runtime_of
from tests.support.harness import needs_jax, wait_until


@needs_jax
@pytest.mark.faults
def test_it_runs_again_and_again_and_leaves_the_caller_untouched(lab):
    lab.write("mine.py", "SCALE = 10")
    script = lab.script("""
        import contextlib, io, os, signal, sys, cues, meshcoord, mine

        def with_torch(offset):
            import torch
            for _ in range(2):
                with meshcoord.init() as s:
                    torch.distributed.all_reduce(total := torch.tensor(s.rank), group=s.group("tp"))
            print("hello from", s.rank)
            return total.item() * mine.SCALE + offset

        def with_jax():
            import jax
            return meshcoord.init().mode, jax.numpy.ones(jax.local_device_count())

        def state():
            return dict(os.environ), [signal.getsignal(n) for n in range(1, 32)], os.getcwd()

        before, cell = state(), io.StringIO()
        with contextlib.redirect_stdout(cell):
            results = [meshcoord.launch(with_torch, 1, mesh="dp=2,tp=2")]
        for mode in ("spmd", "per-device", None):
            by_rank = meshcoord.launch(with_jax, devices=2, mode=mode)
            results.append([(mode, len(array)) for mode, array in by_rank])
        cues.tell(results=results, cell=cell.getvalue())
        assert state() == before and not {"torch", "jax", "grpc"} & set(sys.modules)
    """)
    elsewhere = {"MESHCOORD_COORDINATOR": lab.address, "OMPI_COMM_WORLD_SIZE": "9"}
    caller = lab.python(script, env=elsewhere).exits(0)
    [told] = caller.facts
    spmd = [["spmd", 2]]
    assert told["results"] == [[11, 11, 51, 51], spmd, [["per-device", 1]] * 2, spmd]
    assert "hello from 3" in told["cell"]
    assert "cold" not in caller.err


def test_it_raises_with_the_failing_ranks_traceback(lab):
    script = lab.script("""
        import threading, cues, meshcoord

        def train():
            import torch
            with meshcoord.init() as s:
                if s.rank == 1:
                    raise ValueError("bad batch")
                torch.distributed.barrier()

        for call in (
            lambda: meshcoord.launch(train, devices=3),
            lambda: meshcoord.launch(train, devices=3, mesh="dp=2"),
            lambda: meshcoord.launch(train, threading.Lock()),
        ):
            try:
                call()
            except meshcoord.Error as error:
                who = getattr(error, "rank", None)
                cues.tell(kind=type(error).__name__, error=str(error), who=who)
    """)
    failed, misfit, unpicklable = lab.python(script).exits(0).facts
    assert (failed["kind"], failed["who"]) == ("WorkerFailed", 1)
    assert 'in train\n    raise ValueError("bad batch")' in failed["error"]
    assert (misfit["kind"], "needs 2 devices" in misfit["error"]) == ("UsageError", True)
    assert "can't be sent to workers" in unpicklable["error"]


@needs_jax
def test_the_runtime_is_found_behind_a_closure_or_an_object():
    import jax.numpy as jnp

    class Job:
        def __call__(self):
            return jnp.ones(1)

    assert _runtime_of(lambda: jnp.ones(1)) == _runtime_of(Job()) == "jax"


def test_nothing_outlives_a_caller_that_is_killed(lab):
    script = (
        "import cues, meshcoord; meshcoord.launch(lambda: (print('ready'), cues.wait('never')))"
    )
    caller = lab.python(lab.script(script), env={"TMPDIR": str(lab.folder)})
    caller.wait_for("ready")
    caller.signal(signal.SIGKILL)
    wait_until(lambda: not lab.living())

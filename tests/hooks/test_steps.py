"""The steps of torch scripts that know nothing of us."""

import re
import textwrap

import pytest

from meshcoord_agent.core.progress.step_monitor import _usual_rate
from tests.support.harness import needs_jax

pytestmark = pytest.mark.torch

PRELUDE = """
import os, time, cues, torch
torch.manual_seed(0)
models = [torch.nn.Linear(2, 2) for _ in range(2)]
optimizers = [torch.optim.Adam(model.parameters()) for model in models]

def backward(index, scale=lambda loss: loss):
    scale(models[index](torch.ones(2)).square().sum()).backward()
"""
# Each makes 7 steps.
LOOPS = {
    "two optimizers, with accumulation": """
        for _ in range(7):
            for index, optimizer in enumerate(optimizers):
                backward(index), backward(index), optimizer.step()
    """,
    "a subclass": """
        class Clipped(torch.optim.Adam):
            def step(self):
                return super().step()

        optimizer = Clipped(models[0].parameters())
        for _ in range(7):
            backward(0), optimizer.step()
    """,
    "updates that a scaler skips": """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
        for step in range(9):
            optimizers[0].zero_grad()
            backward(0, lambda loss: scaler.scale(loss * (float("inf") if step in (2, 5) else 1)))
            scaler.step(optimizers[0]), scaler.update()
    """,
    "compiled": """
        graphs = []
        torch._dynamo.config.reorderable_logging_functions = {print}
        backend = lambda graph, _: graphs.append(graph) or graph.forward
        steps = [torch.compile(each.step, backend=backend) for each in optimizers]
        for _ in range(7):
            backward(0), backward(1), [step() for step in steps]
        print(len(graphs), dict(torch._dynamo.utils.counters["graph_break"]).values())
    """,
}
END = """
print([model.weight.tolist() for model in models], flush=True)
cues.wait("end")
"""
STARTS = {
    "warm": [],
    "cold": ["--no-warm"],
    "wrapped": ["--no-python", "sh", "-c", 'python "$0"; :'],
}


@pytest.mark.parametrize(
    ("loop", "start"),
    [*zip(LOOPS, ["wrapped", "warm", "cold", "warm"], strict=True)],
)
@pytest.mark.faults
def test_steps_are_counted_and_the_script_cannot_tell(lab, loop, start):
    script = lab.script(PRELUDE + textwrap.dedent(LOOPS[loop]) + END)
    plain = lab.python(script)
    lab.serve()
    agent = lab.agent("a", *STARTS[start], script, nnodes=1)
    agent.wait_for(r"\]\]\]")
    lab.status(until=lambda s: s["progress"] and s["progress"]["step"] >= 7)
    lab.status(until=lambda s: s["progress"]["seconds_ago"] > 1.5)
    progress = lab.status()["progress"]
    assert (progress["step"], progress["inferred"]) == (7, True)
    lab.cue("end")
    assert agent.exits(0).out == plain.exits(0).out
    ours = [line for line in agent.err.splitlines() if not re.search(r"^meshrun: |\[c10d\]", line)]
    assert len(ours) == len(plain.err.splitlines())


def test_the_last_steps_of_a_job_that_ends_are_counted(lab):
    lab.serve()
    script = PRELUDE + textwrap.dedent(LOOPS["two optimizers, with accumulation"])
    lab.agent("a", lab.script(script), nnodes=1).exits(0)
    assert lab.status()["progress"]["step"] == 7


@needs_jax
@pytest.mark.faults
def test_steps_are_counted_however_jax_debug_nans_is_set_and_it_still_raises(lab):
    script = lab.script("""
        import cues, jax, pytest
        from meshcoord_hooks import steps
        step, state, counts = jax.jit(lambda x: x / x), jax.numpy.ones(2), []
        step(state)

        def train():
            before = steps.so_far()
            [step(state) for _ in range(5)]
            counts.append(steps.so_far() - before >= 4)

        for debugs in (False, True):
            jax.config.update("jax_debug_nans", debugs), train()
        for debugs in (False, True):
            with jax.debug_nans(debugs):
                train()
        with jax.debug_nans(True), pytest.raises(FloatingPointError):
            step(state * 0)
        cues.tell(counts=counts)
    """)
    agent = lab.meshrun(script).exits(0)
    assert (agent.facts[0]["counts"], "is off" in agent.err) == ([True] * 4, False)


@needs_jax
def test_in_jax_neither_an_evaluation_nor_a_gradients_part_is_a_step(lab):
    script = lab.script("""
        import jax, jax.numpy as jnp
        weights = [jnp.ones(2)] * 4
        loss = lambda weights, x: sum(weights).sum() * x
        gradient, evaluate = jax.jit(jax.grad(loss)), jax.jit(lambda w, x: (loss(w, x), w))
        update = jax.jit(lambda weights, parts: jax.tree.map(jnp.subtract, weights, parts))
        for step in range(20):
            weights = update(weights, [gradient(weights, 1.0) for _ in range(2)][-1])
        [evaluate(weights, 1.0) for _ in range(50)]
    """)
    lab.serve()
    lab.agent("a", script, nnodes=1).exits(0)
    assert 19 <= lab.status()["progress"]["step"] <= 22


def test_a_pause_does_not_lower_the_rate():
    assert _usual_rate([(0, 0), (1, 2), (46, 3), (47, 5), (48, 7)]) == 2


def test_a_scripts_own_steps_win(lab):
    body = """
        import meshcoord
        session = meshcoord.init()
        for step in range(3):
            backward(0), optimizers[0].step(), session.step(100 + step)
    """
    lab.serve()
    agent = lab.agent("a", lab.script(PRELUDE + textwrap.dedent(body) + END), nnodes=1)
    status = lab.status(until=lambda s: s["progress"] and s["progress"]["step"] == 102)
    assert not status["progress"]["inferred"]
    lab.cue("end"), agent.exits(0)


@pytest.mark.faults
def test_time_lost_runs_to_the_first_step_after_a_restart(lab):
    body = """
        generation = os.environ["TORCHELASTIC_RESTART_COUNT"]
        cues.wait(f"step {generation}"), backward(0), optimizers[0].step()
        cues.wait(f"end {generation}")
        raise SystemExit(generation == "0")
    """
    lab.serve()
    lab.cue("step 0")
    agent = lab.agent(
        "a", "--max-restarts", 1, lab.script(PRELUDE + textwrap.dedent(body)), nnodes=1
    )
    lab.status(until=lambda status: status["progress"])
    lab.cue("end 0")
    lab.status(until=lambda s: s["generation"] and (s["generations"][0]["seconds_lost"] or 0) > 2)
    lab.cue("step 1")
    failed, next_one = lab.status(until=lambda status: status["progress"])["generations"]
    assert failed["seconds_lost"] == next_one["stepped"] - failed["ended"] > 2
    lab.cue("end 1"), agent.exits(0)

"""snapshot(wait=False): what is restored is what was there at the call, or an earlier snapshot."""

import contextlib
import threading
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

from meshcoord._snapshots.torch import cuda_copies, overlap, tensors
from meshcoord_agent.core.snapshots.machine import SnapshotCore
from tests.snapshots.comparing import shown
from tests.support.harness import PATIENCE
from tests.support.one_process import run

pytestmark = pytest.mark.torch


@pytest.fixture
def copy_may_begin(monkeypatch):
    """A copy in the background begins only once this is set, or training waits for it."""
    event, write, end = threading.Event(), tensors.write, overlap.Overlap.end

    def late_write(*arguments):
        if threading.current_thread().name == overlap.BACKGROUND:
            assert event.wait(PATIENCE)
            event.clear()
        write(*arguments)

    def let_begin_and_end(*arguments):
        event.set(), end(*arguments), event.clear()

    monkeypatch.setattr(overlap, "_LEAST_BYTES", 0)
    monkeypatch.setattr(tensors, "write", late_write)
    monkeypatch.setattr(overlap.Overlap, "end", let_begin_and_end)
    return event


def made():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 1))
    loose = {"sums": numpy.zeros(3), "seen": torch.zeros(2), "log": bytearray(b"a")}
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), **loose}


def gradients(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(4, 2)).square().mean().backward()
    state["sums"] += 1
    state["seen"] += 1
    state["log"][0] += 1


STEPS = {
    "plain": lambda state: (gradients(state), state["optimizer"].step()),
    "closure": lambda state: state["optimizer"].step(lambda: gradients(state)),
    "named closure": lambda state: state["optimizer"].step(closure=lambda: gradients(state)),
}


def after(story, **taking):
    """Two snapshots, of which the second overlaps with the story. Returns what is restored."""
    seen = SimpleNamespace(kept={})

    def script(worker):
        worker.restore(state := made())
        for number in (1, 2):
            STEPS["plain"](state)
            seen.kept[number] = shown(state)
            worker.snapshot(number, state, wait=number == 1, **taking)
        story(state, worker)
        seen.step, seen.state = worker.restore(state).step, shown(state)

    seen.said = run(script).said
    assert seen.state == seen.kept[seen.step]
    return seen


@pytest.mark.parametrize("is_promised", [True, False])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_the_next_step_waits_for_the_copy_and_all_else_is_kept_at_once(
    copy_may_begin, step, is_promised
):
    seen = after(lambda state, _: step(state), is_promised=is_promised)
    assert (seen.step, "dropped" in seen.said) == (2, False)


def test_a_closure_runs_before_the_wait(copy_may_begin):
    def story(state, worker):
        copying = worker.snapshots._overlap._thread
        assert state["optimizer"].step(copying.is_alive) is True
        assert not copying.is_alive()

    assert after(story).step == 2


CHANGES = {
    "in place": lambda state: nn.init.zeros_(state["model"][0].weight),
    "through .data": lambda state: state["model"][0].weight.data[1, 1].mul_(-1),
    "reordered": lambda state: (weight := state["model"][0].weight.data).copy_(weight.roll(1, 0)),
    "a moment": lambda state: next(iter(state["optimizer"].state.values()))["exp_avg"].zero_(),
    "by a compiled step": lambda s: torch.compile(s["optimizer"].step, backend="aot_eager")(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_promised", [True, False])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_outside_of_a_step_drops_that_snapshot(copy_may_begin, change, is_promised):
    seen = after(lambda state, _: change(state), is_promised=is_promised)
    assert seen.step == 1
    assert "has changed outside of an optimizer's step()" in seen.said


def test_so_does_one_that_is_undone_before_the_copy_ends(monkeypatch):
    def write_while_changed(copies, buffer):
        weight = copies[0][0].data
        if threading.current_thread().name == overlap.BACKGROUND:
            weight.neg_(), write(copies, buffer), weight.neg_()
        else:
            write(copies, buffer)

    write = tensors.write
    monkeypatch.setattr(overlap, "_LEAST_BYTES", 0)
    monkeypatch.setattr(tensors, "write", write_while_changed)
    assert after(lambda *_: None, is_promised=False).step == 1


def test_one_that_was_put_off_is_taken_while_training_pauses(monkeypatch):
    def story(state, worker):
        worker.snapshots._overlap._thread.join(PATIENCE)
        STEPS["plain"](state)

    answers = iter([False, True])
    monkeypatch.setattr(overlap, "_LEAST_BYTES", 0)
    monkeypatch.setattr(SnapshotCore, "leaves_out", lambda *_: next(answers, False))
    assert after(story).step == 2


def test_after_such_a_change_training_waits(copy_may_begin):
    def script(worker):
        worker.restore(state := made())
        for number in (1, 2):
            worker.snapshot(number, state, wait=False)
            kept = shown(state)
            nn.init.constant_(state["model"][0].weight, number)
        assert (worker.restore(state).step, shown(state)) == (2, kept)

    assert run(script).said.count("From now on, training waits") == 1


@pytest.mark.parametrize(("has_stepped", "step"), [(False, 2), (True, 1)])
def test_one_that_the_agent_has_put_off_is_taken_if_it_is_the_last(
    copy_may_begin, monkeypatch, has_stepped, step
):
    monkeypatch.setattr(SnapshotCore, "leaves_out", lambda _, key, can_wait, *__: can_wait)
    assert after(lambda state, _: has_stepped and STEPS["plain"](state)).step == step


@pytest.mark.parametrize(
    "tensor",
    [
        torch.rand(3, 4, 5, 6).to(memory_format=torch.channels_last),
        torch.rand(9).bfloat16()[1:],
        torch.rand(5, dtype=torch.complex64).conj(),
        torch.rand(9)[::2],
        torch.rand(9)[:2:2],
        torch.rand(2**20 + 1).bfloat16(),
        torch.tensor(1.0),
    ],
)
def test_a_sum_shows_a_change_in_any_layout(tensor):
    before = overlap._sum(tensor).item()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    assert overlap._sum(copy.view(-1).view(torch.uint8)).item() == before
    tensor[(-1,) * tensor.dim()] += 1
    assert overlap._sum(tensor).item() != before


@pytest.mark.parametrize("is_sampled", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(8, 8), (1024, 512), (2**16, 8), (3, 5001)])
def test_a_sum_shows_values_that_have_only_moved_or_changed_sign(shape, dtype, is_sampled):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    others = [tensor.roll(1, 0), tensor.roll(4, 1), tensor.flip(1), tensor.T, -tensor]
    for columns in [slice(1, None, 2), slice(3, None, 4)] + [3] * (not is_sampled):
        others.append(tensor.clone())
        others[-1][:, columns].neg_()
    sums = [overlap._sum(each, is_sampled).item() for each in (tensor, *others)]
    assert sums[0] not in sums[1:]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("apart", [overlap._COLUMNS, overlap._ROWS * overlap._COLUMNS])
def test_a_sum_shows_changes_that_are_in_step_with_its_own_blocks(dtype, apart):
    tensor = torch.randn(apart + 4200, 68, generator=torch.Generator().manual_seed(0)).to(dtype)
    swapped, negated = tensor.clone(), tensor.clone()
    swapped[[3, 3 + apart]] = tensor[[3 + apart, 3]]
    negated[: 2 * overlap._COLUMNS, 1::2].neg_()
    assert len({overlap._sum(each).item() for each in (tensor, swapped, negated)}) == 3


def test_a_pin_that_fails_is_reported_once(monkeypatch):
    errors = {"cudaHostRegister": lambda *_: 2, "cudaGetErrorString": lambda _: "out of memory"}
    monkeypatch.setattr(torch.cuda, "cudart", lambda: SimpleNamespace(**errors))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(tensors, "write", lambda _, buffer: cuda_copies.pin(buffer, "cpu"))
    job = run(lambda worker: [worker.snapshot(step, torch.ones(1)) for step in range(4)])
    assert job.said.count("can't pin the memory for snapshots (out of memory)") == 1

"""Which snapshot is restored, and what the user is told of it."""

import numpy
import pytest
import torch

from meshcoord import UsageError
from meshcoord._agreement.agreement import Agreement
from meshcoord_agent.snapshots.buffers import MemoryFile
from tests.snapshots.comparing import Holder
from tests.support.harness import wait_until
from tests.support.one_process import Crash, run

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("last", [11, 12])
@pytest.mark.parametrize(("hosts", "devices"), [("a", 2), ("ab", 1)])
def test_ranks_that_redo_a_step_in_their_own_process_get_one_attempts(hosts, devices, last):
    def script(worker):
        state = {"attempt": None}
        if kept := worker.restore(state):
            assert (kept.step, state["attempt"]) == (last, 2)
            return
        worker.snapshot(10, {"attempt": 1})
        if worker.rank == 0:
            worker.snapshot(11, {"attempt": 1})
        assert worker.restore(state).step == 10
        for step in range(11, last + 1):
            worker.snapshot(step, {"attempt": 2})
        worker.crash()

    assert run(script, hosts, devices).has_succeeded


def poisoned(state):
    state["model"].weight.data[0, 0] = float("nan")


def with_model():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    model.weight = torch.nn.Parameter(torch.ones(2, 2))
    return {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters()),
        "losses": torch.ones(2),
    }


@pytest.mark.parametrize(
    ("made", "poison", "name"),
    [
        (with_model, poisoned, "model.weight"),
        (
            with_model,
            lambda s: s["optimizer"].state[s["model"].weight].update(m=torch.tensor(torch.nan)),
            "optimizer.state.0.m",
        ),
        (
            lambda: (
                with_model() | {"bare": (m := torch.nn.Linear(2, 2)).state_dict(), "_": m.forward}
            ),
            lambda s: s["bare"]["bias"].fill_(torch.nan),
            "bare.bias",
        ),
        (lambda: {"w": numpy.ones(3)}, lambda s: s["w"].put(1, numpy.nan), "w"),
        (
            lambda: with_model() | {"app": Holder(w=torch.ones(3).bfloat16())},
            lambda s: s["app"].held["w"].fill_(torch.nan),
            "app.w",
        ),
    ],
)
@pytest.mark.parametrize(("hosts", "devices"), [("a", 2), ("abc", 1)])
def test_the_snapshot_from_before_one_ranks_nan_stays(made, poison, name, hosts, devices):
    def script(worker):
        state = made()
        if kept := worker.restore(state):
            assert kept.step == 2
            return
        for step in range(1, 10):
            worker.barrier()
            if (step, worker.rank) == (3, 1):
                poison(state)
            worker.snapshot(step, state)
        worker.crash()

    job = run(script, hosts, devices)
    assert job.has_succeeded
    assert (
        f"restored step 2 from each host's own memory, since at step 3 on rank 1, {name} has NaN"
        in job.said
    )
    assert job.said.count("skipping snapshots") == 1


def test_nan_that_isnt_in_weights_or_was_there_from_the_start_is_kept():
    def script(worker):
        state = with_model()
        state["model"].unused = torch.nn.Parameter(torch.full((2,), torch.nan))
        kept = worker.restore(state)
        assert (kept.step if kept else 0) == worker.generation
        state["losses"][0] = state["model"][0].running_mean[0] = torch.nan
        worker.snapshot(worker.generation + 1, state)
        if worker.generation < 2:
            worker.crash()

    assert run(script).has_succeeded


@pytest.mark.parametrize(
    ("error", "expected"),
    [(Crash, [None, 9, 9, 8, 7, None]), (OSError, [None, *[9] * 6, *[8] * 3, *[7] * 3, None])],
)
def test_a_run_that_gets_no_further_goes_back_and_then_starts_from_none(error, expected):
    def script(worker):
        kept = worker.restore({})
        starts.append(kept and kept.step)
        ledger = worker.host.snapshots._store.ledger
        if kept or not worker.generation:
            for step in range(kept.step + 1 if kept else 1, 10):
                worker.snapshot(step, {})
                # A host whose checksums lag behind keeps a snapshot more.
                wait_until(lambda step=step: ledger.settled and ledger.settled.step == step)
            worker.barrier()
            raise error

    starts = []
    job = run(script, expected=[OSError])
    assert starts == expected
    assert "no snapshot restored: the script kept failing, and got no further after" in job.said


def test_steps_with_nan_dont_count_as_how_far_a_run_has_got():
    def script(worker):
        kept = worker.restore(state := {"w": torch.ones(2)})
        starts.append(kept and kept.step)
        for step in range(kept.step + 1 if kept else 1, [20, 6, 9, 0][worker.generation]):
            state["w"][0] = torch.nan if step > 2 and not worker.generation else 1
            worker.snapshot(step, state)
        if worker.generation < 3:
            worker.crash()

    starts = []
    run(script)
    assert starts == [None, 2, 5, 8]


def test_a_snapshot_whose_restore_keeps_raising_is_passed_over():
    class Unready(Holder):
        def state_dict(self):
            if not self.held:
                raise Crash
            return self.held

    def script(worker):
        state = {"object": Unready()}
        assert not worker.restore(state)
        if not worker.generation:
            state["object"].held["function"] = print
            worker.snapshot(1, state)
            worker.crash()

    job = run(script)
    assert (job.has_succeeded, job.record.generation) == (True, 3)


def test_a_host_that_is_drained_during_anothers_nan_hands_over_the_last_good_snapshot():
    def script(worker):
        if kept := worker.restore(state := {"w": torch.ones(2)}):
            assert kept.step == 2
            return
        assert not worker.generation
        for step in range(1, 10):
            worker.barrier()
            state["w"][0] = torch.nan if step > 2 and worker.rank else 1
            worker.snapshot(step, state)
        worker.drain(worker.job.coordinator.job.plan.slots[0].host)

    assert run(script, "abc", nnodes=2, spares=1, snapshot_copies=0).has_succeeded


def test_a_host_whose_agent_cant_write_costs_no_earlier_snapshot(monkeypatch):
    def small_only(file, size):
        if size > 2**20:
            raise OSError(27, "File too large")
        return extend(file, size)

    def script(worker):
        for step in range(1, 10):
            worker.barrier()
            worker.snapshot(step, {"bytes": bytes(2**20 if step > 2 and worker.rank else 1)})
        assert worker.restore({}).step == 2

    extend = MemoryFile.extend
    monkeypatch.setattr(MemoryFile, "extend", small_only)
    assert run(script, "ab").said.count("this host's agent got an error (File too large") == 1


def test_a_run_that_gets_further_loses_nothing_even_if_its_steps_begin_again_in_each_epoch():
    def script(worker):
        kept = worker.restore({})
        starts.append(kept and kept.step)
        if worker.generation < 5:
            worker.snapshot(0, {}), worker.snapshot(9 - worker.generation, {})
            worker.crash()

    starts = []
    run(script)
    assert starts == [None, 9, 8, 7, 6, 5]


@pytest.mark.parametrize(("checkpoints", "step"), [((None, 4), 5), ((5, 5), None), ((4, 9), None)])
def test_a_snapshot_that_isnt_newer_than_the_checkpoint_changes_nothing(checkpoints, step):
    def script(worker):
        state = {"w": torch.zeros(2)}
        with pytest.raises(UsageError, match="a whole number or None as newer_than, not '4'"):
            worker.restore(state, "4")
        kept = worker.restore(state, checkpoints[worker.rank])
        if not worker.generation:
            worker.snapshot(5, {"w": torch.ones(2)})
            worker.crash()
        assert (kept and kept.step, state["w"][0]) == (step, bool(step))

    job = run(script, devices=2)
    assert ("isn't newer than the script's own step" in job.said) == (step is None)


def test_one_line_names_the_edits_that_a_snapshot_overrides():
    def script(worker):
        is_edited = worker.generation >= 2
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5 if is_edited else 1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        own = Holder(limit=1 + is_edited)
        own.not_in_its_state = worker.generation
        state = {"model": model, "optimizer": optimizer, "own": own, "clip": 1 + is_edited}
        worker.restore(state)
        worker.barrier()
        assert len(worker.job.warnings) == is_edited
        if not is_edited:
            optimizer.step(), scheduler.step(), optimizer.step(), scheduler.step()
            worker.snapshot(worker.generation + 1, state)
            worker.crash()

    [line] = run(script, devices=2).warnings
    assert "optimizer.param_groups.0.lr is 0.0625, not 0.5" in line
    assert "own.held.limit is 1, not 2; clip is 1, not 2" in line
    assert "not_in_its_state" not in line


def test_ranks_pass_another_barrier_only_if_one_has_something_to_say(monkeypatch):
    def script(worker):
        worker.snapshot(1, {"count": 1})
        assert worker.restore({"count": 0}).state == {"count": 1}
        assert set(passed) == {"restore(): steps"}
        worker.restore({"count": 0} | ({"new": 1} if worker.rank else {}))
        assert "restore(): why" in passed

    gather, passed = Agreement.gather, []
    monkeypatch.setattr(
        Agreement, "gather", lambda *given: passed.append(given[1]) or gather(*given)
    )
    assert run(script, devices=2).has_succeeded


def test_ranks_that_snapshot_at_different_steps_restore_nothing_and_are_told():
    def script(worker):
        worker.snapshot(worker.rank, {})
        assert worker.restore({}) is None

    assert "ranks call snapshot() at different steps" in run(script, devices=2).said

"""torchdata's loader: the batches after a crash are those of an undisturbed run."""

import random

import numpy
import pytest
import torch
from torch.utils import data

from tests.support.one_process import run

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SAMPLES, BATCHES, EPOCHS = 8, 4, 3


class Noisy(data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), numpy.random.rand()])


class Stream(data.IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(SAMPLES))


class Wrapper:
    def __init__(self, loader):
        self.loaders = {"train": loader}

    def state_dict(self):
        return self.loaders["train"].state_dict()

    def load_state_dict(self, state):
        self.loaders["train"].load_state_dict(state)


def train(make, crash_at=None, wrap=lambda loader: loader, epoch_of=None):
    """Each step's batch, and a number that the training draws. And the job."""
    steps = {}

    def script(worker):
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
        loader = make()
        kept = worker.restore(state := {"loader": wrap(loader), "epoch": 0})
        step = kept.step if kept else 0
        for epoch in range(epoch_of(step) if epoch_of else state["epoch"], EPOCHS):
            if hasattr(loader.sampler, "set_epoch"):
                loader.sampler.set_epoch(epoch)
            for batch in loader:
                state["epoch"], step = epoch, step + 1
                steps[step] = batch.tolist(), torch.rand(()).item()
                worker.snapshot(step, state)
                if step == crash_at:
                    worker.crash()

    return steps, run(script)


def by_epoch(**options):
    sampler = data.DistributedSampler(dataset := Noisy(), num_replicas=1, rank=0)
    return StatefulDataLoader(dataset, 2, sampler=sampler, **options)


def shuffled(**options):
    return StatefulDataLoader(Noisy(), 2, shuffle=True, **options)


LOADERS = {
    "set_epoch": by_epoch,
    "set_epoch, one process": lambda: by_epoch(num_workers=1),
    "shuffled": shuffled,
    "a generator of its own": lambda: shuffled(num_workers=1, generator=torch.Generator()),
    "persistent processes": lambda: shuffled(num_workers=2, persistent_workers=True),
    "a state for every third batch": lambda: shuffled(num_workers=2, snapshot_every_n_steps=3),
}


@pytest.mark.parametrize("name", LOADERS)
def test_batches_and_noise_are_as_in_an_undisturbed_run(name):
    undisturbed, _ = train(LOADERS[name])
    for crash_at in (BATCHES + 1, 2 * BATCHES):
        steps, job = train(LOADERS[name], crash_at)
        assert (steps, job.warnings) == (undisturbed, [])


def test_watching_a_loader_changes_none_of_its_batches():
    torch.manual_seed(0)
    loader = shuffled(num_workers=2)
    alone = [(batch.tolist(), torch.rand(()).item()) for _ in range(EPOCHS) for batch in loader]
    assert list(train(lambda: shuffled(num_workers=2))[0].values()) == alone


@pytest.mark.parametrize("processes", [0, 1])
def test_a_snapshot_starts_no_loader_that_is_idle(processes):
    """It is first used in epoch 1, and then only at every other step."""

    def script(worker):
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
        loader = by_epoch(num_workers=processes)
        kept, batches = worker.restore(state := {"loader": loader}), None
        for step in range(kept.step + 1 if kept else 1, 9):
            if step % 2 == 0:
                loader.sampler.set_epoch(1)
                batches = batches or iter(loader)
                seen[step] = next(batches).tolist()
            if crashes:
                worker.snapshot(step, state)
            if step in crashes:
                worker.crash()

    seen, crashes = {}, ()
    run(script)
    undisturbed, seen, crashes = seen, {}, (1, 4, 5)
    assert (run(script).warnings, seen) == ([], undisturbed)


def test_a_wrapper_may_look_into_its_idle_loaders_state():
    class Curious(Wrapper):
        def state_dict(self):
            return {"batches": super().state_dict()["_num_yielded"]}

    assert run(lambda worker: worker.snapshot(0, {"loader": Curious(shuffled())})).has_succeeded


def test_a_loader_in_an_object_of_the_scripts_own():
    make = LOADERS["set_epoch, one process"]
    assert train(make, 5, Wrapper)[0] == train(make)[0]


def test_a_script_that_works_out_its_epoch_from_the_step():
    assert train(by_epoch, BATCHES, epoch_of=lambda step: step // BATCHES)[0] == train(by_epoch)[0]


def test_a_script_that_forgets_its_epoch_is_told(capsys):
    train(by_epoch, BATCHES + 1, epoch_of=lambda _: 0)
    assert "in the middle of epoch 1, but its sampler is set to epoch 0" in capsys.readouterr().err


class Counted:
    """It keeps nothing of torch's own loader."""

    def __init__(self, loader):
        self.state_dict, self.load_state_dict = dict, id


@pytest.mark.parametrize(
    ("make", "wrap", "line"),
    [
        (lambda: data.DataLoader(Noisy(), 2, num_workers=1), Counted, "had child processes"),
        (
            lambda: StatefulDataLoader(Stream(), 2, num_workers=1),
            Wrapper,
            "has a stream that draws",
        ),
        (
            lambda: StatefulDataLoader(Noisy(), 2, sampler=data.RandomSampler(Noisy())),
            Wrapper,
            "has a random sampler with no state dict",
        ),
    ],
)
def test_one_line_says_where_it_cant_be_exact(make, wrap, line):
    [warning] = train(make, 2, wrap)[1].warnings
    assert line in warning

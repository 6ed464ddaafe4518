"""Getting a DataLoader back to its place, while training draws from the same generators."""

import contextlib
import itertools
import random

import numpy
import pytest
import torch
from torch.utils import data

from meshcoord._loops.loader import LoaderPlace
from meshcoord._snapshots.values import generators

pytestmark = [pytest.mark.torch, pytest.mark.processes]


@pytest.fixture(autouse=True)
def unwatched_afterwards(monkeypatch):
    monkeypatch.setattr(data.DataLoader, "_get_iterator", data.DataLoader._get_iterator)


class Noisy(data.Dataset):
    def __init__(self, count=22):
        self.count, self.own, self.loaded = count, numpy.random.default_rng(0), []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded.append(index)
        return index + torch.rand(1) + random.random() + self.own.random()


class Stream(data.IterableDataset):
    def __iter__(self):
        return (index + torch.tensor([random.random()]) for index in range(22))


class Lazy(Noisy):
    def __init__(self):
        super().__init__()
        self.own = None

    def __getitem__(self, index):
        self.own = self.own or numpy.random.default_rng(0)
        return super().__getitem__(index)


class Counting(Noisy):
    def __getitem__(self, index):
        return super().__getitem__(index) + len(self.loaded)


@contextlib.contextmanager
def watched(kind, **options):
    torch.manual_seed(0)
    random.seed(0)
    loader = data.DataLoader(kind(), batch_size=2, shuffle=kind is not Stream or None, **options)
    with contextlib.closing(LoaderPlace(loader)) as place:
        yield loader, place
    loader._iterator = None


def get_batch_samples(loader):
    """Named as Trainer's is."""
    return iter(loader)


def train(loader, place, ahead, epochs, kept=None, peeks=False):
    """Each batch, with the state from just before its fetch. The loop holds `ahead` more."""
    own = generators.generators(generators.in_use())
    if kept:
        place.resume(kept[0])
        for name, state in kept[1].items():
            own[name].load_state_dict(state)
    for _ in range(epochs):
        iterator = get_batch_samples(loader)
        next(iter(loader)) if peeks else None
        held = list(itertools.islice(iterator, ahead))
        while True:
            states = {name: each.state_dict() for name, each in own.items()}
            state = place.state(place.count - len(held)), states
            held += itertools.islice(iterator, 1)
            if not held:
                break
            yield state, (held.pop(0) + torch.rand(1)).tolist()


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.parametrize("kind", [Noisy, Stream, Lazy])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_the_batches_are_those_of_an_undisturbed_run(kind, options, ahead, capsys):
    with watched(kind, **options) as (loader, place):
        states, batches = zip(*train(loader, place, ahead, epochs=3), strict=True)
    length = len(batches) // 3
    for step in (0, 3, length - 1, length, length + 4):
        with watched(kind, **options) as (loader, place):
            rest = train(loader, place, ahead, 3 - step // length, states[step])
            assert tuple(batch for _, batch in rest) == batches[step:]
    assert "meshcoord" not in capsys.readouterr().err


def test_an_indexed_dataset_loads_one_batch_again():
    with watched(lambda: Noisy(1000)) as (loader, place):
        kept, _ = next(itertools.islice(train(loader, place, 0, 1), 400, None))
    with watched(lambda: Noisy(1000)) as (loader, place):
        next(train(loader, place, 0, 1, kept))
    assert len(loader.dataset.loaded) == 2 + 2


def test_a_look_at_a_batch_of_the_same_loader_leaves_the_place_alone():
    with watched(Noisy) as (loader, place):
        states, batches = zip(*train(loader, place, 0, 1, peeks=True), strict=True)
    with watched(Noisy) as (loader, place):
        assert tuple(batch for _, batch in train(loader, place, 0, 1, states[4])) == batches[4:]


def test_data_that_depend_on_something_else_are_reported(capsys):
    with watched(Counting) as (loader, place):
        kept, _ = list(train(loader, place, 1, 1))[5]
    with watched(Counting) as (loader, place):
        list(train(loader, place, 1, 1, kept))
    assert capsys.readouterr().err.count("isn't what it was before the restart") == 1

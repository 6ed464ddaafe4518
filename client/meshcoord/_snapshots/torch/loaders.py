"""What torchdata's StatefulDataLoader leaves out of its state dict. This uses its private API.

A loaded state takes effect when the script next iterates, as it does after `torch.load`. But making
that iterator draws from generators, which an undisturbed run wouldn't do. And its processes would
start their own generators from the epoch's seed again.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import data
from torch.utils.weak import WeakIdKeyDictionary
from torchdata.stateful_dataloader import StatefulDataLoader, stateful_dataloader

from meshcoord._snapshots.torch import loader_processes
from meshcoord._snapshots.values import generators

_DEEPEST, _MOST_ITEMS = 3, 64
# Each draws an epoch's order, and has no state dict in which to say which.
_FORGETFUL_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)

_get_iterator: Any = getattr(StatefulDataLoader, "_get_iterator", None)
_Iterator: Any = getattr(stateful_dataloader, "_StatefulMultiProcessingDataLoaderIter", object)
_IS_AS_WE_KNOW_IT = (
    hasattr(_Iterator, "_update_snapshot")
    and hasattr(_Iterator, "_process_data")
    and [*inspect.signature(_Iterator._process_data).parameters][1:3] == ["data", "worker_id"]
)


@dataclass
class _Resume:
    """What the next iterator gets, if the state that it loads is still this one."""

    state: Any = None
    epoch: Any = None
    workers: dict[str, str] = field(default_factory=dict)


_watched: Any = WeakIdKeyDictionary()


class Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._notes: dict[str, Any] = {}

    def watch(self) -> None:
        if _IS_AS_WE_KNOW_IT:
            StatefulDataLoader._get_iterator = _start
            _watched.setdefault(self._loader, _Resume())

    @property
    def is_idle(self) -> bool:
        return _IS_AS_WE_KNOW_IT and self._loader._iterator is None

    @contextlib.contextmanager
    def not_starting(self) -> Iterator[None]:
        """An idle loader would start iterating to give its state, ahead of its set_epoch()."""
        loader = self._loader
        loader._iterator = SimpleNamespace(state_dict=lambda: loader.next_iter_state or {})
        try:
            yield
        finally:
            loader._iterator = None

    def notes(self) -> dict[str, Any]:
        self.watch()
        loader, resume = self._loader, _watched.get(self._loader, _Resume())
        iterator = getattr(loader, "_iterator", None)
        if iterator is not None or resume.state is not getattr(loader, "next_iter_state", None):
            resume = _Resume(None, _epoch_of(loader), getattr(iterator, "as_of_its_state", {}))
        states = list(map(loader_processes.state_as_text, _own_generators(loader)))
        return {"epoch": resume.epoch, "generators": states, "workers": resume.workers}

    def expect(self, notes: dict[str, Any] | None) -> str:
        """Says what won't be as it was, if anything."""
        self._notes, loader = notes or {}, self._loader
        if not _IS_AS_WE_KNOW_IT:
            return (
                "is of a torchdata that we don't know, so random numbers may differ from here on."
            )
        if any(isinstance(each, _FORGETFUL_SAMPLERS) for each in _samplers(loader)):
            return (
                "has a random sampler with no state dict, so the rest of this epoch comes in "
                "another order. Use shuffle=True, or a DistributedSampler."
            )
        if _is_stream(loader) and any(self._notes.get("workers", {}).values()):
            return (
                "has a stream that draws random numbers in the loader's processes. For the rest of "
                "this epoch they may differ from those of an undisturbed run."
            )
        return ""

    def forget_loaded_state(self) -> None:
        """Loading the state of an idle loader wouldn't."""
        self._loader.next_iter_state = None

    def on_loaded(self) -> None:
        loader, notes = self._loader, self._notes
        for each, state in zip(_own_generators(loader), notes.get("generators", ()), strict=False):
            loader_processes.set_state_from_text(each, state)
        # A stream may draw its order again as it starts, and needs the epoch's seed for that.
        workers = {} if _is_stream(loader) else notes.get("workers", {})
        state = getattr(loader, "next_iter_state", None)
        _watched[loader] = _Resume(state, notes.get("epoch"), workers)


def find(value: Any, name: str = "", depth: int = _DEEPEST) -> Iterator[tuple[str, Loader]]:
    """The loaders that an object is or holds, by their paths of attributes."""
    if isinstance(value, StatefulDataLoader):
        yield name, Loader(value)
    elif depth and not isinstance(value, type | torch.nn.Module):
        held = value if type(value) in (dict, list, tuple) else getattr(value, "__dict__", {})
        if len(held) <= _MOST_ITEMS or depth == _DEEPEST:
            for key, each in held.items() if hasattr(held, "items") else enumerate(held):
                if type(key) in (str, int):
                    yield from find(each, f"{name}.{key}", depth - 1)


def _start(loader: Any) -> Any:
    """In place of `_get_iterator`."""
    if (resume := _watched.get(loader)) is None:
        return _get_iterator(loader)
    _watched[loader] = _Resume()
    if resume.state is None or resume.state is not loader.next_iter_state:
        return _new_iterator(loader, {})
    own = (generators.Generator(g.get_state, g.set_state) for g in _own_generators(loader))
    with generators.undisturbed(*own):
        iterator = _new_iterator(loader, resume.workers)
    epoch = _epoch_of(loader)
    if resume.epoch not in (None, epoch) and not iterator._finished:
        if not _is_stream(loader) and iterator._num_yielded >= len(loader):
            iterator._finished = True  # The script has rightly gone on to the next epoch.
        else:
            print(
                f"meshcoord: warning: a restored loader was in the middle of epoch {resume.epoch}, "
                f"but its sampler is set to epoch {epoch}. Keep the epoch in the state.",
                file=sys.stderr,
            )
    for sampler in _samplers(loader) if iterator._finished else ():
        # A StatefulDistributedSampler would skip as many samples of the next epoch.
        if getattr(sampler, "next_yielded", None) is not None:
            sampler.next_yielded = None
    return iterator


def _new_iterator(loader: Any, workers: dict[str, str]) -> Any:
    if not loader.num_workers:
        return _get_iterator(loader)
    loader.check_worker_number_rationality()
    with loader_processes.reporting(loader, workers):
        iterator = _WatchedIterator(loader, workers)
    loader.next_iter_state = None
    generators.kept_processes.update(iterator._workers)
    return iterator


class _WatchedIterator(_Iterator):  # type: ignore[misc]
    def __init__(self, loader: Any, workers: dict[str, str]) -> None:
        # Each process's generators: after its latest batch, and when the state dict was last made.
        self._latest, self.as_of_its_state = dict(workers), workers
        super().__init__(loader, loader.next_iter_state)

    def _process_data(self, data: Any, worker_id: int, *rest: Any) -> Any:
        if isinstance(data, loader_processes.Batch):
            data, self._latest[str(worker_id)] = data
        return super()._process_data(data, worker_id, *rest)

    def _update_snapshot(self, *arguments: Any, **options: Any) -> None:
        super()._update_snapshot(*arguments, **options)
        self.as_of_its_state = dict(self._latest)


def _is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, data.IterableDataset)


def _samplers(loader: Any) -> list[Any]:
    batches = loader.batch_sampler
    return [loader.sampler] if batches is None else [batches, getattr(batches, "sampler", None)]


def _epoch_of(loader: Any) -> int | None:
    epochs = (getattr(each, "epoch", None) for each in _samplers(loader))
    return next((epoch for epoch in epochs if type(epoch) is int), None)


def _own_generators(loader: Any) -> list[Any]:
    held = (getattr(each, "generator", None) for each in (loader, *_samplers(loader)))
    return [each for each in held if isinstance(each, torch.Generator)]

"""Where torch's own DataLoader is in its epoch, and getting back there. This uses its private API.

We note the generators' states when an iterator is made, and before each of its latest fetches. To
resume, we make the iterator again under the first, skip indices, and repeat the latest fetches
under the others. A stream has no indices, and is read from its start. A repeated batch that comes
out differently shows that the data depend on something else, and the user is told.
"""

from __future__ import annotations

import contextlib
import marshal
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, ClassVar, NamedTuple
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader, IterableDataset, dataloader
from xxhash import xxh3_64_hexdigest

from meshcoord._loops.overrides import Unsupported
from meshcoord._snapshots.snapshots import print_warning
from meshcoord._snapshots.torch import loader_processes
from meshcoord._snapshots.values import generators
from meshcoord_hooks.torch.waits import walk

_SAMPLED_ITEMS, _MOST_PARTS = 16, 8
_SECONDS_BEFORE_TELLING = 5.0
# Both match "module:function".
_PASSES_ON = re.compile(r"^(torch|accelerate)\.|\.combined_loader:")
_LOOPS = re.compile(r"\.loops\.fetchers:|get_batch_samples$|:_run_epoch$")

_get_iterator: Any = DataLoader._get_iterator
# By the id of each one's loader.
_places: dict[int, LoaderPlace] = {}


class _Fetch(NamedTuple):
    # Both as they were before it.
    generators: dict[str, Any]
    processes: dict[str, str]
    # Its first few values, and for a tensor how often it had been written.
    parts: list[tuple[Any, int]]

    @property
    def digest(self) -> str:
        """Empty if training has written into the batch."""
        if any(torch.is_tensor(part) and part._version != written for part, written in self.parts):
            return ""
        samples = [_sample_of(part) if torch.is_tensor(part) else part for part, _ in self.parts]
        return xxh3_64_hexdigest(marshal.dumps(samples, 2))


class LoaderPlace:
    def __init__(self, loader: Any, most_ahead: int = 1, first: int = 0) -> None:
        """`most_ahead` is how many batches the library fetches before training needs them.

        After a resume, it gets the epoch's `first` batches again, and then those not yet used.
        """
        if type(loader).__iter__ is not DataLoader.__iter__ or not _is_stock(loader):
            raise Unsupported(
                f"its data come from a {type(loader).__name__}, which neither iterates as torch's "
                "DataLoader does nor has a state dict"
            )
        self.loader, self.is_stream = loader, isinstance(loader.dataset, IterableDataset)
        self.count = 0
        names = ("dataset", "collate_fn", "generator", "sampler", "batch_sampler")
        self._generators = loader_processes.Generators({n: getattr(loader, n) for n in names})
        self._recent = deque[_Fetch](maxlen=most_ahead + 1)
        # Those before a stream's second fetch. Lightning runs an epoch's hooks after the first.
        self._second: dict[int, tuple[dict[str, Any], str]] = {}
        # The generators when the iterator was made, and all else when this epoch began.
        self._made: dict[str, Any] | None = None
        self._began: dict[str, Any] = {}
        self._processes: dict[str, str] = {}
        # The state from which the next iterator goes on, and then, until that has caught up.
        self._pending: dict[str, Any] = {}
        self._saved: dict[str, Any] = {}
        # The generators of the replay.
        self._cursor: dict[str, Any] = {}
        self._to_skip, self._first = 0, first
        watch_loaders()
        _places[id(loader)] = self

    def close(self) -> None:
        _places.pop(id(self.loader), None)

    def state(self, used: int | None) -> dict[str, Any]:
        """`used` is how many batches training has had. None if this epoch has no iterator yet."""
        state: dict[str, Any] = {"held": self._generators.get(only_held=True)}
        if used is None:
            lasting = self._made, self._processes
            made, processes = lasting if self.loader.persistent_workers else (None, {})
            began = {"samplers": self._sampler_counters(), "processes": processes}
            return state | {"made": made, "began": began}
        if not self._made:
            raise Unsupported("the script has made the loader's iterator, or started its processes")
        if self.count < self._saved.get("count", 0):
            return self._saved
        began, oldest = dict(self._began), self.count - len(self._recent)
        start = 0 if self.is_stream or self._first else max(used - 1, oldest)
        if start and self._recent:
            began["processes"] = self._recent[start - oldest].processes
        fetches = {n: (each.generators, each.digest) for n, each in enumerate(self._recent, oldest)}
        counts = {"start": start, "used": used, "count": self.count}
        return (
            state | counts | {"made": self._made, "began": began, "fetches": self._second | fetches}
        )

    def resume(self, state: dict[str, Any]) -> None:
        """Have the next iterator go on from there."""
        first = state["began"].get("generators", state["held"])
        first, _ = state.get("fetches", {}).get(state.get("start"), (first, ""))
        with generators.undisturbed():
            self._generators.have_made(first)
        self.set_held_generators(state)
        for sampler, counters in zip(self._samplers(), state["began"]["samplers"], strict=False):
            vars(sampler).update(counters)
        self._pending, self._to_skip, self.loader._iterator = state, state.get("start", 0), None

    def set_held_generators(self, state: dict[str, Any]) -> None:
        self._generators.set(state["held"])

    def skip(self, batches: int) -> None:
        """Have the next iterator leave out this many batches of an indexed dataset."""
        self._to_skip, self.loader._iterator = 0 if self.is_stream else batches, None

    # For the iterators.

    def make_iterator(self) -> Any:
        saved, began, now = self._pending, self._pending.get("began", {}), self._generators.get()
        self._processes, self._made = began.get("processes", {}), saved.get("made") or now
        # Persistent processes may be from an earlier epoch, and have the seed that it drew.
        self._cursor = began.get("generators", now)
        self._generators.set(self._made)
        iterator = self._new_iterator()
        self._pending, self._saved = {}, saved if saved.get("count") else {}
        if "count" in saved:
            self._cursor = self._generators.get()
            self._generators.set(now)
        return iterator

    def on_epoch_begun(self) -> None:
        if self._pending.get("made") and self.loader.num_workers:
            self._generators.set(self._cursor)
        self._saved, self._second = {}, {}
        self.count = 0
        self._recent.clear()
        self._began = {
            "generators": self._generators.get(),
            "samplers": self._sampler_counters(),
            "processes": dict(self._processes),
        }

    def skip_indices(self, indices: Iterator[Any]) -> int:
        skipped, self._to_skip = self._to_skip, 0
        if skipped:
            deque(islice(indices, skipped), maxlen=0)
            self.count = skipped
        return skipped

    def on_report(self, process: int, states: str) -> None:
        self._processes = self._processes | {str(process): states}

    def fetch(self, usual: Callable[[], Any], skip: Callable[[], object]) -> Any:
        if self._saved:
            with self._replaying():
                for batch in self._replay(usual, skip):
                    return batch
            self._saved = {}
        if not self.count and not self.loader.num_workers:
            self._began["generators"] = self._generators.get()  # The sampler starts only now.
        skip()
        return self._fetch(usual)

    def _fetch(self, usual: Callable[[], Any]) -> Any:
        # With processes, only the sampler draws here.
        before = self._generators.get(only_held=bool(self.loader.num_workers)), self._processes
        batch = usual()
        if self.is_stream and self.count == 1:
            self._second = {1: (before[0], "")}
        if not self._recent:
            self._generators.look_again()
        self._recent.append(_Fetch(*before, list(_parts_of(batch, depth=4))))
        self.count += 1
        return batch

    def _replay(self, usual: Callable[[], Any], skip: Callable[[], object]) -> Iterator[Any]:
        """The batches that the library must get again. There are none once it has caught up."""
        saved, began = self._saved, time.monotonic()
        if not self.count and not self.loader.num_workers:
            self._began["generators"] = saved["began"]["generators"]
            self._generators.set(self._began["generators"])
        skip()
        while (number := self.count) < saved["count"]:
            states, digest = saved["fetches"].get(number, ({}, ""))
            self._generators.set(states)
            try:
                batch = self._fetch(usual) if number in saved["fetches"] else self._pass(usual)
            except StopIteration:
                print_warning(f"the data end after {number} batches, and had more before.")
                return
            if digest and digest != self._recent[-1].digest:
                saved["fetches"] = {n: (its, "") for n, (its, _) in saved["fetches"].items()}
                print_warning(
                    f"batch {number + 1} of this epoch isn't what it was before the restart, so "
                    "later ones may differ from an undisturbed run's too. The data depend on "
                    "something that no snapshot has, such as an attribute of the dataset."
                )
            if (seconds := time.monotonic() - began) > _SECONDS_BEFORE_TELLING and self.is_stream:
                began = float("inf")
                print_warning(
                    f"reading a stream's first {saved['count']} batches again, to find its place, "
                    f"takes about {seconds * saved['count'] / self.count:.0f} s."
                )
            if not self._first <= number < saved["used"]:
                yield batch

    def _pass(self, usual: Callable[[], Any]) -> Any:
        batch = usual()
        self.count += 1
        return batch

    @contextlib.contextmanager
    def _replaying(self) -> Iterator[None]:
        now = self._generators.get()
        self._generators.set(self._cursor)
        try:
            yield
        finally:
            self._cursor = self._generators.get()
            self._generators.set(now)

    def _new_iterator(self) -> Any:
        if not self.loader.num_workers:
            self.on_epoch_begun()
            return _InThisProcess(self)
        self.loader.check_worker_number_rationality()
        with loader_processes.reporting(self.loader, self._processes, with_held=True):
            iterator = _InProcesses(self)
        generators.kept_processes.update(iterator._workers)
        return iterator

    def _samplers(self) -> list[Any]:
        found = [self.loader.sampler, self.loader.batch_sampler]
        for each in found:
            inner = (getattr(each, name, None) for name in ("sampler", "batch_sampler"))
            found += [its for its in inner if not any(its is known for known in found)]
        return [each for each in found if type(each).__dictoffset__]

    def _sampler_counters(self) -> list[dict[str, int]]:
        """A sampler may count its own epochs."""
        return [{k: v for k, v in vars(s).items() if type(v) is int} for s in self._samplers()]


class _InThisProcess(dataloader._SingleProcessDataLoaderIter):
    def __init__(self, place: LoaderPlace) -> None:
        self._place = place
        super().__init__(place.loader)

    def _next_data(self) -> Any:
        place = self._place
        return place.fetch(super()._next_data, lambda: place.skip_indices(self._sampler_iter))


class _InProcesses(dataloader._MultiProcessingDataLoaderIter):
    def __init__(self, place: LoaderPlace) -> None:
        self._place = place
        super().__init__(place.loader)

    def _reset(self, *arguments: Any, **options: Any) -> None:
        self._place.on_epoch_begun()
        super()._reset(*arguments, **options)

    def _next_index(self) -> Any:
        # Each batch must go to the process that it went to before.
        for _ in range(self._place.skip_indices(self._sampler_iter) % self._num_workers):
            next(self._worker_queue_idx_cycle)
        return super()._next_index()  # type: ignore[no-untyped-call]

    def _process_data(self, data: Any, process: int) -> Any:
        if isinstance(data, loader_processes.Batch):
            self._place.on_report(process, data.generators)
            data = data.batch
        return super()._process_data(data, process)  # type: ignore[no-untyped-call]

    def _next_data(self) -> Any:
        return self._place.fetch(super()._next_data, lambda: None)


class OtherLoaders:
    """A loader with persistent processes, as for evaluation, draws its seed only once a run."""

    started: ClassVar = WeakSet[Any]()
    # How many had done so before the restart, and have yet to start again.
    awaited = 0

    @classmethod
    def count(cls) -> int:
        return len(cls.started) + cls.awaited

    @classmethod
    def expect(cls, count: int) -> None:
        cls.awaited = max(count - len(cls.started), 0)


def watch_loaders() -> None:
    DataLoader._get_iterator = _make_iterator  # type: ignore[method-assign,assignment]


def skip_batches(loader: Any, batches: int) -> None:
    """Have an indexed loader's next iterator leave out this many."""
    with contextlib.suppress(Unsupported):
        (_places.get(id(loader)) or LoaderPlace(loader)).skip(batches)


def _is_stock(loader: Any) -> bool:
    return type(loader)._get_iterator in (_get_iterator, _make_iterator)


def _make_iterator(loader: Any) -> Any:
    if (place := _places.get(id(loader))) and _is_for_training():
        return place.make_iterator()
    if not loader.persistent_workers:
        iterator = _get_iterator(loader)
        # Those of an evaluation may outlast it, and the next one has others.
        generators.kept_processes.update(getattr(iterator, "_workers", ()))
        return iterator
    OtherLoaders.started.add(loader)
    if not OtherLoaders.awaited:
        return _get_iterator(loader)
    OtherLoaders.awaited -= 1
    with generators.undisturbed():
        return _get_iterator(loader)


def _is_for_training() -> bool:
    """Whether the library's loop is asking. The script may look at a batch of the same loader."""
    callers = (f"{f.f_globals.get('__name__')}:{f.f_code.co_name}" for f in walk(sys._getframe(2)))
    caller = next((each for each in callers if not _PASSES_ON.search(each)), "")
    return bool(_LOOPS.search(caller))


def _parts_of(value: Any, depth: int) -> Iterator[tuple[Any, int]]:
    """Reading a GPU's tensor would wait for it."""
    if type(value) is torch.Tensor:
        is_dense = value.layout is torch.strided and not (value.is_nested or value.is_quantized)
        if value.is_cpu and is_dense and not value.is_inference():
            yield value, value._version
    elif type(value) in (int, float, str):
        yield value, 0
    elif depth and isinstance(value, Mapping | list | tuple):
        for each in islice(value.values() if isinstance(value, Mapping) else value, _MOST_PARTS):
            yield from _parts_of(each, depth - 1)


def _sample_of(tensor: Any) -> Any:
    return tensor.reshape(-1)[:: tensor.numel() // _SAMPLED_ITEMS | 1].tolist()

"""The generators that a loader draws from, and having its processes report theirs."""

from __future__ import annotations

import contextlib
import ctypes
import json
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from types import MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from meshcoord._snapshots.values.generators import Generator

_DEEPEST, _MOST_ITEMS, _MOST_VISITS = 6, 64, 2000


class Generators:
    """The process's own generators, and those that some objects or the script's globals hold."""

    def __init__(self, holders: dict[str, Any] | None = None) -> None:
        self._holders = holders
        self._all = {"random": portable(random), "torch": portable(torch.default_generator)}
        if numpys := sys.modules.get("numpy.random"):
            self._all["numpy.random"] = portable(numpys)
        self.look_again()

    def look_again(self) -> None:
        """A dataset or a collator may make its generator at its first use."""
        self.held = _find(self._holders) if self._holders else {}
        self._all |= self.held

    def have_made(self, names: Iterable[str]) -> None:
        """If any of these is yet to be made, load one sample. That draws from the others."""
        if self._holders and not self._all.keys() >= set(names):
            dataset, collate = self._holders["dataset"], self._holders["collate_fn"]
            with contextlib.suppress(Exception):
                is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
                collate([next(iter(dataset)) if is_stream else dataset[0]])
            self.look_again()

    def get(self, only_held: bool = False) -> dict[str, Any]:
        chosen = self.held if only_held else self._all
        return {name: each.state_dict() for name, each in chosen.items()}

    def set(self, states: dict[str, Any]) -> None:
        for name in states.keys() & self._all.keys():
            self._all[name].load_state_dict(states[name])


def portable(value: Any) -> Any:
    """A `Generator` that also takes its state after that has been JSON. None for other values."""
    numpys = sys.modules.get("numpy.random")
    if value is random or (isinstance(value, random.Random) and _has_state(value)):
        return Generator(value.getstate, lambda its: value.setstate((its[0], (*its[1],), its[2])))
    if isinstance(value, torch.Generator):
        return Generator(partial(state_as_text, value), partial(set_state_from_text, value))
    if numpys and (value is numpys or isinstance(value, numpys.RandomState)):
        return Generator(partial(value.get_state, legacy=False), value.set_state)
    if numpys and isinstance(value, numpys.Generator):
        bits = value.bit_generator
        return Generator(lambda: bits.state, partial(setattr, bits, "state"))
    return None


def _has_state(generator: random.Random) -> bool:
    return not isinstance(generator, random.SystemRandom)


def state_as_text(generator: torch.Generator) -> str:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes).hex()


def set_state_from_text(generator: torch.Generator, text: str) -> None:
    generator.set_state(torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8))


def _find(holders: dict[str, Any]) -> dict[str, Generator]:
    script = vars(sys.modules["__main__"]).items()
    queue = [(name, value, 0) for name, value in holders.items()]
    queue += [(name, value, _DEEPEST) for name, value in script]
    found, seen = {}, set()
    for name, value, depth in queue:
        if id(value) in seen or isinstance(value, type | ModuleType | str | int | float):
            continue
        seen.add(id(value))
        if generator := portable(value):
            found[name] = generator
        elif depth < _DEEPEST and len(queue) < _MOST_VISITS:
            queue += [(f"{name}.{key}", each, depth + 1) for key, each in _parts_of(value)]
    return found


def _parts_of(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    if isinstance(value, partial):
        return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
    if type(value) in (dict, list, tuple):
        parts = value.values() if isinstance(value, dict) else value
        return list(enumerate(parts)) if len(value) <= _MOST_ITEMS else []
    return list(vars(value).items()) if type(value).__dictoffset__ else []


class Batch(NamedTuple):
    batch: Any
    # JSON of the generators of the process that made it, once it had. Empty if that has drawn none.
    generators: str


@contextlib.contextmanager
def reporting(loader: Any, saved: dict[str, str], with_held: bool = False) -> Iterator[None]:
    """The processes of an iterator that is made in here start as `saved`, and send a `Batch`."""
    collate, init = loader.collate_fn, loader.worker_init_fn
    process = _Process(collate, init, saved, with_held)
    # The iterator takes these from the loader, where the script must go on seeing its own.
    loader.collate_fn, loader.worker_init_fn = process.collate, process.init
    try:
        yield
    finally:
        loader.collate_fn, loader.worker_init_fn = collate, init


class _Process:
    """Its methods run in a loader's process."""

    def __init__(self, collate: Any, init: Any, saved: dict[str, str], with_held: bool) -> None:
        self._collate, self._init, self._saved, self._with_held = collate, init, saved, with_held
        self._is_new = True

    def init(self, worker_id: int) -> None:
        if self._init:
            self._init(worker_id)
        info: Any = torch.utils.data.get_worker_info()
        holders = {"dataset": info.dataset, "collate_fn": self._collate}
        self._generators = Generators(holders if self._with_held else None)
        self._as_seeded = pickle.dumps(self._generators.get())
        if saved := self._saved.get(str(worker_id)):
            self._generators.have_made(states := json.loads(saved))
            self._generators.set(states)

    def collate(self, samples: Any) -> Batch:
        batch = self._collate(samples)
        if self._is_new:
            self._is_new = False
            self._generators.look_again()
        now = self._generators.get()
        if pickle.dumps(now) == self._as_seeded:  # That is only a quick way to compare.
            return Batch(batch, "")
        return Batch(batch, json.dumps(now, default=lambda array: array.tolist()))

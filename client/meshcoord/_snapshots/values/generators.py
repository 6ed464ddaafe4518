"""The process's random generators, which every snapshot keeps."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Any, NamedTuple


class Generator(NamedTuple):
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], None]


def in_use() -> list[str]:
    names: list[str] = [name for name in ("random", "numpy.random", "torch") if name in sys.modules]
    has_gpu = "torch" in names and sys.modules["torch"].cuda.is_initialized()
    return [*names, "torch.cuda"] if has_gpu else names


def generators(names: Iterable[str]) -> dict[str, Generator]:
    return {name: _generator(name) for name in names}


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    states = [(each, each.state_dict()) for each in generators(in_use()).values()]
    try:
        yield
    finally:
        for each, state in states:
            each.load_state_dict(state)


def _generator(name: str) -> Generator:
    if name == "random":
        return Generator(random.getstate, random.setstate)
    module = import_module(name)
    if name == "numpy.random":
        return Generator(lambda: module.get_state(legacy=False), module.set_state)
    return Generator(module.get_rng_state, module.set_rng_state)

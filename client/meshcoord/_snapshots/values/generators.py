"""Random generators: the process's own, which every snapshot keeps, and others, as a `Family`."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple
from weakref import WeakSet

from meshcoord._snapshots.values import classes
from meshcoord._snapshots.values.containers import Container, Make

# The child processes whose generators some part of a snapshot keeps.
kept_processes = WeakSet[Any]()


class Generator(NamedTuple):
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


def in_use() -> list[str]:
    names: list[str] = [name for name in ("random", "numpy.random", "torch") if name in sys.modules]
    has_gpu = "torch" in names and sys.modules["torch"].cuda.is_initialized()
    return [*names, "torch.cuda"] if has_gpu else names


def generators(names: Iterable[str]) -> dict[str, Generator]:
    return {name: _generator(name) for name in names}


def count_other_processes() -> int:
    """The script's child processes whose generators no snapshot has, such as a loader's."""
    module = sys.modules.get("multiprocessing")
    return sum(each not in kept_processes for each in module.active_children()) if module else 0


@contextlib.contextmanager
def undisturbed(*others: Generator) -> Iterator[None]:
    states = [(each, each.state_dict()) for each in (*generators(in_use()).values(), *others)]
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


def take_apart(value: Any) -> Container | None:
    details = {"class": classes.name_of(type(value))}
    numpys, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    parts: dict[str, Any]
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        kind, parts = "random", {"state": value.getstate()}
    elif torch and isinstance(value, torch.Generator):
        kind, parts = "torch", {"state": value.get_state(), "device": value.device}
    elif numpys and isinstance(value, numpys.RandomState):
        kind, parts = "RandomState", {"state": value.get_state(legacy=False)}
    elif numpys and isinstance(value, numpys.SeedSequence):
        kind, parts = "SeedSequence", value.state
    elif numpys and isinstance(value, numpys.Generator | numpys.BitGenerator):
        bits = getattr(value, "bit_generator", value)
        kind = "BitGenerator" if bits is value else "Generator"
        # spawn() draws on the seed, and not on the state.
        parts = {"state": bits.state, "seed": getattr(bits, "seed_seq", None)}
    else:
        return None
    return Container(kind, parts, details, is_one_value=True)


def maker(kind: str, details: dict[str, Any], like: Any) -> Make:
    own = like if classes.name_of(type(like)) == details["class"] else None
    make = _MAKERS.get(kind) or partial(_make_numpys, kind)
    return lambda parts, in_place: make(parts, own if in_place else None)


def _make_pythons(parts: dict[str, Any], own: Any) -> Any:
    generator = own or random.Random()
    generator.setstate(parts["state"])
    return generator


def _make_torchs(parts: dict[str, Any], own: Any) -> Any:
    is_alike = own and own.device.type == parts["device"].type
    generator = own if is_alike else import_module("torch").Generator(parts["device"])
    return generator.set_state(parts["state"])


def _make_numpys(kind: str, parts: dict[str, Any], own: Any) -> Any:
    numpys = import_module("numpy.random")
    if kind == "SeedSequence":
        seed = own or numpys.SeedSequence()
        seed.__init__(**parts)
        return seed
    state = parts["state"]
    subclasses = {each.__name__: each for each in numpys.BitGenerator.__subclasses__()}
    bits = subclasses[state["bit_generator"]](parts.get("seed"))
    if kind == "RandomState":
        generator = own or numpys.RandomState(bits)
        generator.set_state(state)
        return generator
    bits.state = state
    if type(own_bits := getattr(own, "bit_generator", own)) is not type(bits):
        return numpys.Generator(bits) if kind == "Generator" else bits
    own_bits.__setstate__(bits.__getstate__())
    return own


_MAKERS: dict[str, Callable[..., Any]] = {"random": _make_pythons, "torch": _make_torchs}

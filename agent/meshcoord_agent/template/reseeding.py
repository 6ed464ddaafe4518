"""What a new Python process has for itself alone, and a forked one would share with the rest."""

from __future__ import annotations

import gc
import os
import random
import threading
import weakref
from typing import Any

from meshcoord_agent.template.imports.hidden import HiddenModules

# numpy takes 128 bits from the system. A seed that a person chose is far smaller.
_LEAST_ENTROPY = 2**64


class Generators:
    """The random generators that the template's imports seeded from the system."""

    def __init__(self, hidden: HiddenModules) -> None:
        self._hidden = hidden
        self._pythons: weakref.WeakSet[random.Random] = weakref.WeakSet()
        self._numpys: list[Any] = []
        self._seed = seed = random.Random.seed

        def noting_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            seed(generator, a, version)
            if a is None:
                self._pythons.add(generator)
            else:
                self._pythons.discard(generator)

        random.Random.seed = noting_seed  # type: ignore[method-assign,assignment]

    def stop_watching(self) -> None:
        """Call this before `gc.freeze`, which takes objects out of sight."""
        random.Random.seed = self._seed  # type: ignore[method-assign]
        if numpy_random := self._hidden.get("numpy.random"):
            kinds = set(numpy_random.BitGenerator.__subclasses__())
            found = (each for each in gc.get_objects() if type(each) in kinds)
            self._numpys = list(filter(_is_seeded_from_system, found))

    def reseed(self) -> None:
        """Python's own `random` module sees to itself."""
        for generator in self._pythons:
            generator.seed()
        for generator in self._numpys:
            generator.state = type(generator)().state
        if numpy_random := self._hidden.get("numpy.random"):
            numpy_random.seed()
        if torch := self._hidden.get("torch"):
            torch.default_generator.seed()


def _is_seeded_from_system(generator: Any) -> bool:
    entropy = getattr(generator._seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= _LEAST_ENTROPY


def renew_identity(hidden: HiddenModules) -> None:
    vars(threading.main_thread())["_native_id"] = threading.get_native_id()
    if processes := hidden.get("multiprocessing.process"):
        processes.current_process().authkey = os.urandom(32)

"""Whether the template can be forked, and what each fork must then get for itself alone."""

from __future__ import annotations

import contextlib
import gc
import os
import random
import sys
import threading
import warnings
import weakref
from collections.abc import Set
from pathlib import Path
from typing import Any

from meshcoord_agent.processes import linux

# numpy takes 128 bits from the system, and torch 64. A seed that a person chose is far smaller.
_LEAST_ENTROPY, _LEAST_TORCH_SEED = 2**64, 2**32
_GLOBAL: random.Random = vars(random)["_inst"]
# pyarrow starts it. It only gives memory back, and its allocator does without it after a fork.
_NEEDLESS_THREAD = "jemalloc_bg_thd"


def fork_hazard(usual_descriptors: Set[int]) -> str | None:
    """What has happened here that a forked child can't live with, such as a driver's start."""
    for fd, file in linux.open_files().items():
        if fd not in usual_descriptors and file not in (os.devnull, "/dev/urandom"):
            return f"it keeps {file} open"
    if names := set(_threads_that_ignore_forks()) - {_NEEDLESS_THREAD}:
        return f"it has started a thread, {min(names)}, that would not survive a fork"
    return None


def _threads_that_ignore_forks() -> list[str]:
    """The threads that are still there after a trial fork.

    A pool that knows about forks, such as OpenBLAS's, winds down as one begins.
    """
    if not (before := _other_threads()):
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # JAX warns of the very thing that we are testing for.
        if (child := os.fork()) == 0:
            os._exit(0)
    os.waitpid(child, 0)
    return [name for thread, name in _other_threads().items() if thread in before]


def _other_threads() -> dict[str, str]:
    """The kernel's name for each, by id."""
    found = {}
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError):
            found[thread] = Path(f"/proc/self/task/{thread}/comm").read_text(errors="replace")
    return {thread: name.strip() for thread, name in found.items()}


class Generators:
    """Each fork seeds afresh the generators that were seeded from the system, and no others."""

    def __init__(self) -> None:
        self._pythons: weakref.WeakSet[random.Random] = weakref.WeakSet([_GLOBAL])
        self._state = _GLOBAL.getstate()
        self._numpys: list[Any] = []
        self._seed = seed = random.Random.seed

        def noting_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            seed(generator, a, version)
            if a is None:
                self._pythons.add(generator)
            else:
                self._pythons.discard(generator)

        random.Random.seed = noting_seed  # type: ignore[method-assign,assignment]
        random.seed = _GLOBAL.seed

    def stop_watching(self) -> None:
        """Call this before `gc.freeze`, which takes objects out of sight."""
        random.Random.seed = self._seed  # type: ignore[method-assign]
        random.seed, self._state = _GLOBAL.seed, _GLOBAL.getstate()
        if numpy_random := _loaded("numpy.random"):
            kinds = set(numpy_random.BitGenerator.__subclasses__())
            found = (each for each in gc.get_objects() if type(each) in kinds)
            self._numpys = list(filter(_is_seeded_from_system, found))

    def reseed(self) -> None:
        _GLOBAL.setstate(self._state)  # Python seeds this one at every fork.
        for generator in self._pythons:
            generator.seed()
        for generator in self._numpys:
            generator.state = type(generator)().state
        torchs = getattr(sys.modules.get("torch._C"), "default_generator", None)
        if torchs and torchs.initial_seed() >= _LEAST_TORCH_SEED:
            torchs.seed()


def _is_seeded_from_system(generator: Any) -> bool:
    if generator._seed_seq is None:  # After numpy.random.seed(n), the key begins with n.
        return bool(generator.state["state"].get("key", [0])[0] == 2**31)
    entropy = getattr(generator._seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= _LEAST_ENTROPY


def renew_identity() -> None:
    vars(threading.main_thread())["_native_id"] = threading.get_native_id()
    for processes in filter(
        None, map(_loaded, ("multiprocessing.process", "multiprocess.process"))
    ):
        processes.current_process().authkey = os.urandom(32)


def _loaded(name: str) -> Any:
    """The template may have paused before this module, or inside it."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module

"""The arrays and containers with which a state began, and which training may have replaced there.

If the script still has such a one, as when it was the first of its batches, then it is no longer
part of the state, and restore() must not load into it. If it hasn't, a local variable may stand for
its successor, which only loading in place reaches.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from meshcoord._snapshots.values.arrays import Array, Memory, describe, library

# What has become of one, as the index says. The state has another value in its place,
REPLACED = "replaced"
# or has a copy of it,
COPIED = "copied"
# or has the same tensor, with other memory as its `data`.
MOVED = "moved"


class _Original(NamedTuple):
    memory: Memory
    is_in_use: Callable[[], object]
    value: Callable[[], Any]


class Originals:
    """All are by the repr of their paths."""

    def __init__(self) -> None:
        # Parents come first. Lists and dicts can't be held weakly, so their references are counted.
        self.containers: dict[str, Any] = {}
        self._arrays: dict[str, _Original] = {}

    def add_array(self, key: str, value: Any, array: Array) -> None:
        if array.memory:
            is_in_use = library(array.library).weak_reference(value)
            self._arrays[key] = _Original(array.memory, is_in_use, weakref.ref(value))

    def set_aside(
        self, containers: Collection[int], memory: Collection[Any], arrays: Mapping[str, Any]
    ) -> Iterator[tuple[str, str]]:
        """Those that the script has and the state hasn't, and what has become of each.

        The arguments are the state's: its containers' ids, its memory, and its own arrays.
        """
        for key in [key for key, each in self.containers.items() if id(each) not in containers]:
            if self._is_only_ours(key):
                del self.containers[key]
            else:
                yield key, REPLACED
        for key, original in self._arrays.items():
            if key in arrays and original.memory not in memory and original.is_in_use():
                if original.value() is arrays[key]:
                    yield key, MOVED
                else:
                    yield key, COPIED if _are_equal(original.value(), arrays[key]) else REPLACED

    def _is_only_ours(self, key: str) -> bool:
        ours = {key: list[Any]()}
        return sys.getrefcount(self.containers[key]) <= sys.getrefcount(ours[key])


def _are_equal(one: Any, other: Any) -> bool:
    a, b = describe(one), describe(other)
    if not (a and b) or (a.library, a.dtype, a.shape) != (b.library, b.dtype, b.shape):
        return False
    return len(set(library(a.library).fingerprints([a.shards[0].data, b.shards[0].data]))) == 1

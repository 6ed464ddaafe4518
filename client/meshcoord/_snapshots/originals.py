"""The arrays and containers with which a state began, and which training may have replaced there.

If the script still has such a one, as when it was the first of its batches, then it is no longer
part of the state, and restore() must not load into it. If it hasn't, a local variable may stand for
its successor, which only loading in place reaches.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from typing import Any

from meshcoord._snapshots.values.arrays import Array, Memory, library


class Originals:
    """All are by the repr of their paths."""

    def __init__(self) -> None:
        # Parents come first. Lists and dicts can't be held weakly, so their references are counted.
        self.containers: dict[str, Any] = {}
        self._arrays: dict[str, tuple[Memory, Callable[[], object]]] = {}

    def add_array(self, key: str, value: Any, array: Array) -> None:
        if array.memory:
            self._arrays[key] = array.memory, library(array.library).weak_reference(value)

    def set_aside(
        self, containers: Collection[int], memory: Collection[Memory | None]
    ) -> list[str]:
        """Those that the script has, but not among the state's containers' ids or its memory."""
        gone = [key for key, each in self.containers.items() if id(each) not in containers]
        aside = []
        for key in gone:
            if self._is_only_ours(key):
                del self.containers[key]
            else:
                aside.append(key)
        arrays = self._arrays.items()
        return aside + [key for key, (its, alive) in arrays if its not in memory and alive()]

    def _is_only_ours(self, key: str) -> bool:
        ours = {key: list[Any]()}
        return sys.getrefcount(self.containers[key]) <= sys.getrefcount(ours[key])

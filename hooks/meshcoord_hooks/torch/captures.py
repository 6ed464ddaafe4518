"""Knows when a CUDA graph is being captured, which most of our calls to CUDA would spoil."""

from __future__ import annotations

import _thread
import os
import sys

from meshcoord_hooks.features import CAPTURES
from meshcoord_hooks.hints import Any, Callable

# Another thread may be stuck on a hung GPU.
_TURN_SECONDS = 1

# The graphs' ids.
under_way: set[int] = set()
# Each is called before a capture begins.
preparations: list[Callable[[], object]] = []
_lock = _thread.allocate_lock()


class HeldOff:
    """No capture begins inside `with HeldOff() as is_safe`, where a thread may then call CUDA."""

    def __enter__(self) -> bool:
        self._has_lock = _lock.acquire(timeout=_TURN_SECONDS)
        return self._has_lock and not under_way

    def __exit__(self, *_: object) -> None:
        if self._has_lock:
            _lock.release()


def graph_classes(torch: Any) -> tuple[type, ...]:
    newer = getattr(getattr(torch, "accelerator", None), "Graph", None)
    return (torch.cuda.CUDAGraph, newer) if newer else (torch.cuda.CUDAGraph,)


def follow(torch: Any) -> None:
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
    for each in graph_classes(torch):
        CAPTURES.wrap(each, "capture_begin", _before_begin)
        CAPTURES.wrap(each, "capture_end", _before_end)


def _before_begin(graph: object, *_: object, **__: object) -> Any:
    for prepare in preparations:
        prepare()
    with _lock:
        under_way.add(id(graph))
    handled = sys.exc_info()[1]

    def after(_: object) -> None:
        if sys.exc_info()[1] is not handled:  # It has failed to begin.
            under_way.discard(id(graph))

    return after


def _before_end(graph: object) -> Any:
    return lambda _: under_way.discard(id(graph))

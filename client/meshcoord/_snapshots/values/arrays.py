"""What snapshots need to know of a library's arrays, and the arithmetic of their shards."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, Protocol

# A shard's place in its whole array: its start and length in each dimension.
Box = tuple[tuple[int, int], ...]
# What the index says of one value. JSON has made its tuples into lists.
Entry = dict[str, Any]

# Each library's name in an index, the module that a script with such arrays has imported, and ours.
_LIBRARIES = {
    "bytes": ("builtins", "meshcoord._snapshots.values.byte_strings"),
    "torch": ("torch", "meshcoord._runtimes.torch.tensors"),
    "jax": ("jax", "meshcoord._runtimes.jax.arrays"),
    "numpy": ("numpy", "meshcoord._snapshots.values.numpy_arrays"),
}


class Shard(NamedTuple):
    box: Box
    size: int
    # The library's own object.
    data: Any
    # Equal for two shards that are the same memory, as tied weights are.
    identity: Hashable


@dataclass
class Array:
    library: str
    dtype: str
    shape: tuple[int, ...]
    # Those that this process has, without replicas.
    shards: list[Shard]
    # It has floats, or is spread over ranks. A loader's indices and a generator's state are not.
    is_weight: bool = False
    # If it is spread over ranks, a number that tells their group from others.
    group: int | None = None
    # Another rank may have the same shard.
    may_be_replicated: bool = True
    # It is never loaded into, and so as a template gives only its sharding.
    is_immutable: bool = False
    # Whatever else the library needs to make one like it, as JSON.
    details: dict[str, Any] = field(default_factory=dict)


class Source(NamedTuple):
    """A saved shard. `read` gives its bytes, of which those that were asked for are verified."""

    box: Box
    read: Callable[[], memoryview]


class Library(Protocol):
    def describe(self, value: Any) -> Array | None:
        """None for a value of another kind. Raises ValueError for one that can't be kept."""

    def fingerprints(self, shards: Sequence[Any]) -> list[int]:
        """A 64-bit hash of each one's bytes."""

    def write(self, copies: Sequence[tuple[Any, memoryview]], buffer: memoryview) -> None:
        """Copy shards to these parts of a buffer, in row-major order. None of them is empty."""

    def release(self, buffer: memoryview) -> None:
        """The buffer is about to be unmapped."""

    def template(self, entry: Entry, like: Any, others: Sequence[Any]) -> Any:
        """An array to load into, for one that the script has yet to make.

        It is sharded as `like` is, or else on the mesh of one of the script's `others`. Raises
        ValueError if neither tells how.
        """

    def load(self, template: Any, entry: Entry, sources: dict[Box, list[Source]]) -> Any:
        """The restored array. `sources` has what fills each of the template's shards."""


@cache
def library(name: str) -> Library:
    adapter: Library = import_module(_LIBRARIES[name][1])
    return adapter


def describe(value: Any) -> Array | None:
    for name, (theirs, _) in _LIBRARIES.items():
        if theirs in sys.modules and (array := library(name).describe(value)):
            return array
    return None


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, length) for length in shape)


def lengths(box: Box) -> tuple[int, ...]:
    return tuple(length for _, length in box)


def volume(box: Box) -> int:
    return math.prod(lengths(box))


def overlap(one: Box, other: Box) -> Box:
    """Its volume is 0 if they have none."""
    bounds = ((max(a, b), min(a + m, b + n)) for (a, m), (b, n) in zip(one, other, strict=True))
    return tuple((start, max(0, end - start)) for start, end in bounds)


def slices(inner: Box, outer: Box) -> tuple[slice, ...]:
    """The index of one box in an array that holds another."""
    return tuple(slice(a - b, a - b + n) for (a, n), (b, _) in zip(inner, outer, strict=True))

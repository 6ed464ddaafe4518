"""What snapshots need to know of a library's arrays, and the arithmetic of their shards."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from meshcoord._snapshots.mappings import Mapping

# A shard's place in its whole array: its start and length in each dimension.
Box = tuple[tuple[int, int], ...]
# What the index says of one value. JSON has made its tuples into lists.
Entry = dict[str, Any]

# Each library's name in an index, the module that a script with such arrays has imported, and ours.
_LIBRARIES = {
    "bytes": ("builtins", "meshcoord._snapshots.values.byte_strings"),
    "torch": ("torch", "meshcoord._snapshots.torch.tensors"),
    "jax": ("jax", "meshcoord._snapshots.values.jax_arrays"),
    "numpy": ("numpy", "meshcoord._snapshots.values.numpy_arrays"),
}


class Shard(NamedTuple):
    box: Box
    size: int
    # The library's own object.
    data: Any
    # Equal for two shards that are the same memory, as tied weights are.
    identity: Hashable


class Memory(NamedTuple):
    """Where an array's elements lie, from its lowest address to the one after its highest."""

    device: str
    start: int
    end: int
    # In bytes: how far into its storage it starts, and the size of that.
    offset: int
    storage_size: int

    @property
    def is_part(self) -> bool:
        return self.end - self.start < self.storage_size

    @property
    def in_storage(self) -> tuple[int, int]:
        return self.offset, self.storage_size


@dataclass
class Array:
    library: str
    dtype: str
    shape: tuple[int, ...]
    # Those that this process has, without replicas.
    shards: list[Shard]
    has_floats: bool = False
    # If it is spread over ranks, a number that tells their group from others.
    group: int | None = None
    # Another rank may have the same shard.
    may_be_replicated: bool = True
    # It is never loaded into, and so as a template gives only its sharding.
    is_immutable: bool = False
    # Gradients are taken of it.
    is_parameter: bool = False
    # Of one that can be written to, and isn't empty.
    memory: Memory | None = None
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

    def have_nan(self, shards: Sequence[Any]) -> list[bool]:
        """For shards of floats."""

    def write(self, copies: Sequence[tuple[Any, memoryview]], buffer: Mapping) -> None:
        """Copy shards to these parts of a buffer, in row-major order. None of them is empty."""

    def frozen(self, shard: Any) -> Any:
        """One with its present values, whatever the script does next."""

    def template(self, entry: Entry, like: Any, others: Sequence[Any]) -> Any:
        """An array to load into, for one that the script has yet to make.

        It is sharded as `like` is, or else on the mesh of one of the script's `others`. Raises
        Misfit if neither tells how.
        """

    def load(self, template: Any, entry: Entry, sources: dict[Box, list[Source]]) -> Any:
        """The restored array. `sources` has what fills each of the template's shards."""

    def view(self, whole: Any, entry: Entry) -> Any:
        """For an array with a `memory`: the same part of the restored array that it was part of."""

    def weak_reference(self, value: Any) -> Callable[[], object]:
        """For an array with a `memory`: it gives something true for as long as that is in use."""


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

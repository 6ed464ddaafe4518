"""numpy's arrays and scalars, as a `Library`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy
from xxhash import xxh3_64_intdigest

from meshcoord._snapshots.mappings import Mapping
from meshcoord._snapshots.values.arrays import (
    Array,
    Box,
    Entry,
    Memory,
    Shard,
    Source,
    lengths,
    overlap,
    slices,
    whole,
)


def describe(value: Any) -> Array | None:
    if type(value) not in (numpy.ndarray, numpy.memmap) and not isinstance(value, numpy.generic):
        return None
    dtype = value.dtype
    if dtype.hasobject or dtype.names:
        raise ValueError(f"is a numpy array of dtype {dtype}")
    # ml_dtypes' types, such as bfloat16, are known only by their names.
    name = dtype.name if dtype.isbuiltin == 2 else dtype.str
    shard = Shard(whole(value.shape), value.nbytes, value, id(value))
    is_scalar = isinstance(value, numpy.generic)
    array = Array("numpy", name, value.shape, [shard], details={"scalar": is_scalar})
    array.has_floats = not is_scalar and (dtype.kind in "fc" or "float" in dtype.name)
    if not is_scalar and value.size:
        array.memory = _memory_of(value)
        if not value.flags.c_contiguous:
            array.details["stride"] = value.strides
    return array


def have_nan(shards: Sequence[Any]) -> list[bool]:
    with numpy.errstate(invalid="ignore"):
        return [bool(numpy.isnan(shard.max())) for shard in shards]


def fingerprints(shards: Sequence[Any]) -> list[int]:
    return [xxh3_64_intdigest(numpy.ravel(shard).view(numpy.uint8).data) for shard in shards]


def write(copies: Sequence[tuple[Any, memoryview]], buffer: Mapping) -> None:
    for data, destination in copies:
        numpy.copyto(numpy.ndarray(data.shape, data.dtype, destination), data)


def frozen(shard: Any) -> Any:
    return numpy.array(shard)


def template(entry: Entry, like: Any, others: Sequence[Any]) -> Any:
    strides = entry["details"].get("stride")
    order: Any = "F" if strides and strides == sorted(strides) else "C"
    return numpy.empty(entry["shape"], entry["dtype"], order)


def weak_reference(value: Any) -> Callable[[], object]:
    reference = weakref.ref(value.base if isinstance(value.base, numpy.ndarray) else value)
    return lambda: reference() is not None


def view(whole: Any, entry: Entry) -> Any:
    shape, strides = entry["shape"], entry["details"].get("stride")
    below = sum((n - 1) * step for n, step in zip(shape, strides or (), strict=False) if step < 0)
    return numpy.ndarray(
        shape, whole.dtype, whole, Memory(*entry["memory"]).offset - below, strides
    )


def load(template: Any, entry: Entry, sources: dict[Box, list[Source]]) -> Any:
    box = whole(entry["shape"])
    is_ours = isinstance(template, numpy.ndarray) and template.flags.writeable
    array = template if is_ours else numpy.empty(entry["shape"], entry["dtype"])
    fill(array, box, sources.get(box, ()))
    return array[()] if entry["details"]["scalar"] else array


def fill(array: Any, box: Box, sources: Sequence[Source]) -> None:
    """Fill an array that stands for this box."""
    for source in sources:
        saved, both = (
            numpy.ndarray(lengths(source.box), array.dtype, source.read()),
            overlap(box, source.box),
        )
        array[slices(both, box)] = saved[slices(both, source.box)]


def _memory_of(array: Any) -> Memory:
    start, end = _bounds(array)
    first, last = _bounds(array.base) if isinstance(array.base, numpy.ndarray) else (start, end)
    return Memory("cpu", start, end, start - first, last - first)


def _bounds(array: Any) -> tuple[int, int]:
    reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize

"""JAX's arrays, as a snapshot's `Library`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy

from meshcoord._runtimes.jax import private
from meshcoord._snapshots.errors import Misfit
from meshcoord._snapshots.mappings import Mapping
from meshcoord._snapshots.values import numpy_arrays
from meshcoord._snapshots.values.arrays import (
    Array,
    Box,
    Entry,
    Shard,
    Source,
    lengths,
    volume,
    whole,
)


def describe(value: Any) -> Array | None:
    if isinstance(value, jax.core.Tracer):
        raise ValueError("is being traced, as inside jit")
    if not isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return None
    if isinstance(value, jax.Array) and value.is_deleted():
        raise ValueError("has been deleted, or donated to a jitted function")
    details: dict[str, Any] = {"weak": getattr(value, "weak_type", False)}
    if _is_key(value):
        details["key"] = private.key_implementation(value.dtype)
        value = _key_data(value)

    shards: dict[Box, Any] = {}
    if isinstance(value, jax.Array):
        for shard in value.addressable_shards:
            shards.setdefault(_box(shard.index, value.shape), shard.data)
    elif value.sharding:
        indices = value.sharding.addressable_devices_indices_map(value.shape).values()
        shards = {_box(index, value.shape): None for index in indices}
    else:
        shards = {whole(value.shape): None}

    is_spread = value.sharding is not None and not value.sharding.is_fully_addressable
    size = value.dtype.itemsize
    return Array(
        "jax",
        value.dtype.name,
        value.shape,
        [Shard(box, volume(box) * size, data, id(data)) for box, data in shards.items()],
        has_floats=jax.numpy.issubdtype(value.dtype, numpy.inexact),
        group=0 if is_spread else None,
        is_immutable=True,
        details=details,
    )


def fingerprints(shards: Sequence[Any]) -> list[int]:
    return numpy_arrays.fingerprints(_on_host(shards))


def have_nan(shards: Sequence[Any]) -> list[bool]:
    # All the devices' work is queued before we wait for any of it.
    return list(map(bool, jax.device_get([_has_nan(shard) for shard in shards])))


@jax.jit
def _has_nan(shard: Any) -> Any:
    return jax.numpy.isnan(shard).any()


def write(copies: Sequence[tuple[Any, memoryview]], buffer: Mapping) -> None:
    arrays = _on_host([data for data, _ in copies])
    numpy_arrays.write([(array, to) for array, (_, to) in zip(arrays, copies, strict=True)], buffer)


def frozen(shard: Any) -> Any:
    return shard.copy()  # The script may donate it.


def template(entry: Entry, like: Any, others: Sequence[Any]) -> Any:
    if any(lengths(piece["box"]) != tuple(entry["shape"]) for piece in entry["pieces"]):
        raise Misfit("is sharded in the snapshot, and the script has no array in its place")
    return jax.ShapeDtypeStruct(entry["shape"], entry["dtype"])


def load(template: Any, entry: Entry, sources: dict[Box, list[Source]]) -> Any:
    template = _key_data(template) if _is_key(template) else template
    # New ones, since a device may go on using the memory that it is given.
    shards = {box: numpy.empty(lengths(box), template.dtype) for box in sources}
    for box, shard in shards.items():
        numpy_arrays.fill(shard, box, sources[box])

    def shard_at(index: Any) -> Any:
        box = _box(index, template.shape)
        return shards[box] if box in shards else numpy.empty(lengths(box), template.dtype)

    array: Any
    if template.sharding and getattr(template, "committed", True):
        array = jax.make_array_from_callback(template.shape, template.sharding, shard_at)
    else:  # jit may still move it to wherever the other arguments are.
        array = jax.numpy.asarray(shard_at((slice(None),) * len(template.shape)))
    if key := entry["details"].get("key"):
        return jax.random.wrap_key_data(array, impl=key)
    # A weak type gives way to the other operand's, so losing it would change results.
    return private.weakly_typed(array) if entry["details"]["weak"] else array


def _on_host(shards: Sequence[Any]) -> list[Any]:
    for shard in shards:
        shard.copy_to_host_async()
    return list(map(numpy.asarray, shards))


def _box(index: Any, shape: Sequence[int]) -> Box:
    spans = (range(length)[part] for part, length in zip(index, shape, strict=True))
    return tuple((span.start, len(span)) for span in spans)


def _is_key(value: Any) -> bool:
    return bool(jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key))


def _key_data(key: Any) -> Any:
    if isinstance(key, jax.Array):
        return jax.random.key_data(key)
    data = jax.eval_shape(jax.random.key_data, key)
    return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=key.sharding)

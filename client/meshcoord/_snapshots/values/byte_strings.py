"""`bytes`, `bytearray` and `io.BytesIO`, as a `Library` of arrays."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

from xxhash import xxh3_64_intdigest

from meshcoord._snapshots.mappings import Mapping
from meshcoord._snapshots.values.arrays import Array, Box, Entry, Shard, Source, whole

_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (bytes, bytearray, io.BytesIO)}


def describe(value: Any) -> Array | None:
    if type(value) not in _TYPES.values():
        return None
    data = value.getvalue() if isinstance(value, io.BytesIO) else value
    shard = Shard(whole([len(data)]), len(data), data, id(data))
    return Array("bytes", type(value).__name__, (len(data),), [shard])


def fingerprints(shards: Sequence[Any]) -> list[int]:
    return list(map(xxh3_64_intdigest, shards))


def write(copies: Sequence[tuple[Any, memoryview]], buffer: Mapping) -> None:
    for data, destination in copies:
        destination[:] = data


def frozen(shard: Any) -> Any:
    return bytes(shard)


def template(entry: Entry, like: Any, others: Sequence[Any]) -> Any:
    return bytes(entry["shape"][0])


def load(template: Any, entry: Entry, sources: dict[Box, list[Source]]) -> Any:
    return _TYPES[entry["dtype"]](b"".join(s.read() for each in sources.values() for s in each))

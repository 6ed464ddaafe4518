"""Where a DTensor's shard lies, and how to make another like it. This uses private API."""

from __future__ import annotations

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from meshcoord._snapshots.values.arrays import Box

# The shard's box, the first rank of its mesh, and what `empty` needs.
Place = tuple[Box, int, dict[str, Any]]

# Working one out takes longer than copying a small tensor.
_places: WeakKeyDictionary[Any, Place] = WeakKeyDictionary()


def local_tensor(dtensor: Any) -> Any:
    return dtensor._local_tensor


def place_of(dtensor: Any) -> Place:
    if not (place := _places.get(dtensor._spec)):
        # As torch.distributed.checkpoint finds it, which takes a tenth of a second to import.
        utils, mesh = import_module("torch.distributed.tensor._utils"), dtensor.device_mesh
        sizes, offsets = utils.compute_local_shape_and_global_offset(
            dtensor.shape, mesh, dtensor.placements
        )
        box = tuple(zip(map(int, offsets), map(int, sizes), strict=False))
        placements = [
            [getattr(each, "dim", None), getattr(each, "split_factor", None)]
            for each in dtensor.placements
        ]
        details = {"axes": axes_of(mesh), "placements": placements}
        place = _places[dtensor._spec] = box, int(mesh.mesh.min()), details
    return place


def axes_of(mesh: Any) -> list[Any]:
    return list(mesh.mesh_dim_names or range(mesh.ndim))


def empty(shape: Sequence[int], dtype: Any, mesh: Any, details: dict[str, Any]) -> Any:
    """One that is placed as these details say, on a mesh with the same axes."""
    types = import_module("torch.distributed.tensor.placement_types")
    placements = []
    for axis, (dim, split_factor) in enumerate(details["placements"]):
        if dim is None:
            placements.append(types.Replicate())
        elif split_factor is None:
            placements.append(types.Shard(dim))
        else:  # It is sharded within the shards of later axes, whose sizes may have changed.
            later = enumerate(details["placements"][axis + 1 :], start=axis + 1)
            factor = math.prod(mesh.size(other) for other, (its_dim, _) in later if its_dim == dim)
            placements.append(types._StridedShard(dim, split_factor=factor))
    make = import_module("torch.distributed.tensor").empty
    return make(shape, dtype=dtype, device_mesh=mesh, placements=placements)

"""Where a DTensor's shard lies, and how to make another like it. This uses private API."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from meshcoord._snapshots.values.arrays import Box

# The shard's box, the first rank of its mesh, and what `empty` needs.
Place = tuple[Box, int, dict[str, Any]]

# By mesh, and then by shape and placements. Working one out takes longer than copying a small
# tensor, and so does comparing two DTensors' specs.
_places: Any = WeakIdKeyDictionary()


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_dense(value: Any) -> bool:
    """Whether it is a tensor whose elements simply lie in its own memory."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    is_strided = value.layout is torch.strided and not (value.is_quantized or value.is_nested)
    return is_strided and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def local_tensor(dtensor: Any) -> Any:
    return dtensor._local_tensor


def local_or_whole(value: Any) -> Any:
    return local_tensor(value) if is_dtensor(value) else value


def around(local: Any, like: Any) -> Any:
    """One with this shard, that is placed as another is."""
    make = import_module("torch.distributed.tensor").DTensor.from_local
    return make(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def place_of(dtensor: Any) -> Place:
    spec = dtensor._spec
    known: dict[Hashable, Place] = _places.setdefault(spec.mesh, {})
    if not (place := known.get(key := (spec.shape, spec.placements))):
        place = known[key] = _place(spec.shape, spec.mesh, spec.placements)
    return place


def _place(shape: Any, mesh: Any, placements: Sequence[Any]) -> Place:
    # As torch.distributed.checkpoint finds it, which takes a tenth of a second to import.
    utils = import_module("torch.distributed.tensor._utils")
    sizes, offsets = utils.compute_local_shape_and_global_offset(shape, mesh, placements)
    box = tuple(zip(map(int, offsets), map(int, sizes), strict=False))
    splits = [[getattr(p, "dim", None), getattr(p, "split_factor", None)] for p in placements]
    return box, int(mesh.mesh.min()), {"axes": axes_of(mesh), "placements": splits}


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

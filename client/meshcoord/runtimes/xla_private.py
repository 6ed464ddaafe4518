"""Everything that we need of torch_xla and that it doesn't make public."""

from __future__ import annotations

from typing import Any

import torch_xla
from torch_xla.distributed.spmd import xla_sharding


def local_device_names() -> list[str]:
    """Such as TPU:3. Unlike the public functions, this sees through SPMD's one virtual device."""
    return list(torch_xla._XLAC._xla_get_runtime_devices())


def fit_to_torus(grid: Any, shape: tuple[int, ...], may_split: bool) -> Any:
    """torch_xla's copy of JAX's mesh utility. Its public HybridMesh can't split physical axes."""
    fit = xla_sharding._create_device_mesh_for_nd_torus
    return fit(grid, shape, allow_split_physical_axes=may_split)[0]

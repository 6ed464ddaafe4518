"""Everything that we need of torch_xla and that it doesn't make public."""

from __future__ import annotations

from typing import Any

import torch_xla
from torch_xla._internal import pjrt
from torch_xla.distributed.spmd import xla_sharding


def local_device_names() -> list[str]:
    """Such as TPU:3. Unlike the public functions, this sees through SPMD's one virtual device."""
    return list(torch_xla._XLAC._xla_get_runtime_devices())


def start_one_of_several(local_rank: int, workers_here: int) -> None:
    """What torch_xla itself does under torchrun."""
    pjrt.initialize_multiprocess(local_rank, workers_here)


def fit_to_torus(grid: Any, shape: tuple[int, ...], may_split: bool) -> Any:
    """torch_xla's copy of JAX's mesh utility. Its public HybridMesh can't split physical axes."""
    fit = xla_sharding._create_device_mesh_for_nd_torus
    return fit(grid, shape, allow_split_physical_axes=may_split)[0]


def sharding_of(tensor: Any) -> str:
    """A tensor's sharding in XLA's notation. It is empty if it has none."""
    return str(torch_xla._XLAC._get_xla_sharding_spec(tensor))


def make_whole(tensor: Any) -> None:
    """Gather a tensor's data, since `mark_sharding` refuses one that is spread another way."""
    whole = tensor.detach().cpu()
    xla_sharding.clear_sharding(tensor)
    tensor.data = whole.to(tensor.device)

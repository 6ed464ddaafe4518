"""DTensor placements. They are only verified: moving a parameter would break its optimizer."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from meshcoord_protocol.errors import ShardingMismatch


class TorchShardings:
    def tensors(self, state: Any) -> dict[str, Any]:
        return dict(_walk(state, ""))

    def read(self, tensor: Any) -> Any:
        if not hasattr(tensor, "placements"):
            return None
        mesh = tensor.device_mesh
        names = mesh.mesh_dim_names or range(mesh.ndim)
        sides = zip(names, mesh.shape, tensor.placements, strict=True)
        return [f"{name}={size}: {_placement(placement)}" for name, size, placement in sides]

    def impose(self, name: str, tensor: Any, sharding: Any) -> Any:
        if (actual := self.read(tensor)) != sharding:
            raise ShardingMismatch(
                f"{name} is pinned as {sharding}, but is {actual or 'not a DTensor'}. "
                "Placements aren't changed for you: shard it as before, or use another path."
            )
        return tensor

    def rebuild(self, state: Any, tensors: dict[str, Any]) -> Any:
        return state


def _placement(placement: Any) -> str:
    """A placement as text. Its repr may differ between versions of torch that read one file."""
    if hasattr(placement, "split_factor"):
        return f"StridedShard({placement.dim}, {placement.split_factor})"
    if hasattr(placement, "dim"):
        return f"Shard({placement.dim})"
    return "Replicate" if placement.is_replicate() else f"Partial({placement.reduce_op})"


def _walk(state: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(state, torch.Tensor):
        yield path or "the tensor", state
        return
    if isinstance(state, torch.nn.Module):
        state = dict(state.named_parameters()) | dict(state.named_buffers())
    elif hasattr(state, "state_dict"):
        state = state.state_dict()
    elif dataclasses.is_dataclass(state) or isinstance(state, SimpleNamespace):
        state = vars(state)
    if isinstance(state, Mapping | list | tuple):
        for key, part in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from _walk(part, f"{path}.{key}" if path else str(key))

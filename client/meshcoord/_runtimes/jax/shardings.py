"""JAX shardings, kept by axis names and mesh positions, since device ids change between runs."""

from __future__ import annotations

from typing import Any

import jax
import numpy
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from meshcoord_protocol.errors import UsageError

# The last is what a checkpoint is restored into.
_TENSORS = (jax.Array, numpy.ndarray, jax.ShapeDtypeStruct)


class JaxShardings:
    def __init__(self, mesh: jax.sharding.Mesh) -> None:
        self._devices = list(mesh.devices.flat)
        self._positions = {device: position for position, device in enumerate(self._devices)}

    def tensors(self, state: Any) -> dict[str, Any]:
        leaves = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves.values()):
            raise UsageError("pin_sharding() can't be called inside jit, or any other trace.")
        return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, _TENSORS)}

    def read(self, tensor: Any) -> Any:
        sharding = getattr(tensor, "sharding", None)
        if not isinstance(sharding, NamedSharding) or not isinstance(
            sharding.mesh, jax.sharding.Mesh
        ):
            return None
        mesh = sharding.mesh
        positions = [self._positions[device] for device in mesh.devices.flat]
        axes = zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True)
        return {
            "axes": [[name, size, kind.name] for name, size, kind in axes],
            "positions": None if positions == list(range(len(self._devices))) else positions,
            "spec": [list(part) if isinstance(part, tuple) else part for part in sharding.spec],
            "memory": sharding.memory_kind,
        }

    def impose(self, name: str, tensor: Any, sharding: Any) -> Any:
        if self.read(tensor) == sharding:
            return tensor
        names, sizes, kinds = zip(*sharding["axes"], strict=True)
        devices = [self._devices[at] for at in sharding["positions"] or range(len(self._devices))]
        mesh = jax.sharding.Mesh(
            numpy.array(devices).reshape(sizes), names, tuple(AxisType[kind] for kind in kinds)
        )
        spec = PartitionSpec(*(tuple(p) if isinstance(p, list) else p for p in sharding["spec"]))
        wanted = NamedSharding(mesh, spec, memory_kind=sharding["memory"])
        if isinstance(tensor, jax.ShapeDtypeStruct):
            return tensor.update(sharding=wanted)
        if wanted.is_fully_addressable or not getattr(tensor, "is_fully_addressable", True):
            return jax.device_put(tensor, wanted)
        # Each process has the whole array, and keeps its own devices' parts.
        return jax.make_array_from_callback(tensor.shape, wanted, tensor.__getitem__)

    def rebuild(self, state: Any, tensors: dict[str, Any]) -> Any:
        return jax.tree.map_with_path(lambda path, leaf: tensors.get(_name(path), leaf), state)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path) or "the array"

"""JAX shardings, kept by axis names and mesh positions, since device ids change between runs."""

from __future__ import annotations

from typing import Any

import jax
import numpy
from jax.sharding import AxisType, NamedSharding, PartitionSpec


class JaxShardings:
    def __init__(self, mesh: jax.sharding.Mesh) -> None:
        self._devices = list(mesh.devices.flat)
        self._positions = {device: position for position, device in enumerate(self._devices)}

    def tensors(self, state: Any) -> dict[str, Any]:
        leaves = jax.tree.leaves_with_path(state)
        return {
            _name(path): leaf
            for path, leaf in leaves
            if isinstance(leaf, jax.Array | numpy.ndarray)
        }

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
        if wanted.is_fully_addressable or not getattr(tensor, "is_fully_addressable", True):
            return jax.device_put(tensor, wanted)
        # Each process has the whole array, and keeps its own devices' parts.
        return jax.make_array_from_callback(tensor.shape, wanted, tensor.__getitem__)

    def rebuild(self, state: Any, tensors: dict[str, Any]) -> Any:
        return jax.tree.map_with_path(lambda path, leaf: tensors.get(_name(path), leaf), state)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path) or "the array"

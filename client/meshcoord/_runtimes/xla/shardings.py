"""PyTorch/XLA shardings, kept as the tiles of XLA's own notation and applied in place."""

from __future__ import annotations

import re
from typing import Any

import numpy
import torch_xla.distributed.spmd as xs

from meshcoord._runtimes.torch.shardings import TorchShardings
from meshcoord._runtimes.xla import private
from meshcoord_protocol.errors import UsageError

# Such as {devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}, or {devices=[2,2]<=[2,2]T(1,0)}.
_TILED = re.compile(
    r"\{devices=\[(?P<tiles>[0-9,]+)\]"
    r"(?:(?P<listed>[0-9,]+)|<=\[(?P<iota>[0-9,]+)\](?:T\((?P<order>[0-9,]+)\))?)"
    r"(?: last_tile_dim_replicate)?\}"
)


class XlaShardings(TorchShardings):
    def __init__(self, mesh: Any) -> None:
        self._mesh = mesh

    def read(self, tensor: Any) -> Any:
        text = private.sharding_of(tensor) if tensor.device.type == "xla" else ""
        if not text or text.startswith("{unknown"):
            return None
        if text == "{replicated}":
            return "replicated"
        if not (match := _TILED.fullmatch(text)):
            raise UsageError(f"the sharding {text} can't be pinned.")
        numbers = {k: [int(n) for n in v.split(",")] for k, v in match.groupdict().items() if v}
        if not (devices := numbers.get("listed")):
            grid = numpy.arange(numpy.prod(numbers["iota"])).reshape(numbers["iota"])
            devices = grid.transpose(numbers.get("order", range(grid.ndim))).flatten().tolist()
        return {"tiles": numbers["tiles"], "devices": devices}

    def impose(self, name: str, tensor: Any, sharding: Any) -> Any:
        if tensor.device.type != "xla":
            raise UsageError(f"{name} is pinned, but is on {tensor.device}. Move it first.")
        if (actual := self.read(tensor)) == sharding:
            return tensor
        if actual is not None:
            private.make_whole(tensor)
        if sharding == "replicated":
            xs.mark_sharding(tensor, self._mesh, (None,) * tensor.ndim)
        else:
            tiles = sharding["tiles"]
            spec = tuple(axis if tiles[axis] > 1 else None for axis in range(tensor.ndim))
            xs.mark_sharding(tensor, xs.Mesh(sharding["devices"], tuple(tiles)), spec)
        return tensor

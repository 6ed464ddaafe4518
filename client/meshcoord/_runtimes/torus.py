"""Mesh axes laid on TPUs: slices along the outermost axes, and the rest on each slice's torus."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.mesh import Mesh

# Takes one slice's devices, a shape, and whether physical axes may be split. It raises
# NotImplementedError if that is needed and not allowed.
Arrange = Callable[[Sequence[Any], tuple[int, ...], bool], Any]


def lay_out(mesh: Mesh, slices: Sequence[Sequence[Any]], arrange: Arrange) -> Any:
    """An array of the devices, in the mesh's shape."""
    if len({len(devices) for devices in slices}) > 1:
        raise UsageError(
            f"the TPU slices differ in size: {[len(each) for each in slices]} devices."
        )
    across, left = [], len(slices)
    for size in mesh.shape:
        across.append(math.gcd(size, left))
        left //= across[-1]
    within = tuple(size // share for size, share in zip(mesh.shape, across, strict=True))

    try:
        blocks = [arrange(devices, within, False) for devices in slices]
    except NotImplementedError:
        blocks = [arrange(devices, within, True) for devices in slices]
        warnings.warn(
            f"mesh {mesh} fits the TPU only by splitting one of its physical axes, which slows "
            "collectives. Sizes that are products of the slice's own dimensions avoid that.",
            stacklevel=2,
        )
    # Within each axis, the slice is the outer part and the position in the slice the inner.
    rank = len(within)
    tiles = numpy.stack(blocks).reshape((*across, *within))
    return tiles.transpose([n + half for n in range(rank) for half in (0, rank)]).reshape(
        mesh.shape
    )

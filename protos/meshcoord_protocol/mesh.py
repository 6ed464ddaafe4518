"""Mesh arithmetic: named axes, row-major, over devices numbered from 0."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from meshcoord_protocol import limits
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.text import count

INFERRED = -1
_MAX_SIZE = limits.MAX_HOSTS * limits.MAX_DEVICES_PER_HOST
_AXIS = re.compile(r"\s*(\w+)\s*=\s*(-?[0-9]{1,18})\s*")


@dataclass(frozen=True)
class Axis:
    name: str
    size: int

    def __post_init__(self) -> None:
        limits.check_name("an axis name", self.name)
        if not self.name.isidentifier():
            raise UsageError(f"axis name {self.name!r} must be a word, such as dp or tp.")
        if self.size != INFERRED and not 1 <= self.size <= _MAX_SIZE:
            raise UsageError(
                f"axis {self.name} has size {self.size}. "
                f"A size is from 1 to {_MAX_SIZE}, or -1 to infer it."
            )


@dataclass(frozen=True)
class Mesh:
    axes: tuple[Axis, ...]

    def __post_init__(self) -> None:
        limits.check_range("the number of mesh axes", len(self.axes), 1, limits.MAX_AXES)
        for name in self.names:
            if self.names.count(name) > 1:
                raise UsageError(f"mesh {self} names axis {name} twice.")
        if self.shape.count(INFERRED) > 1:
            raise UsageError(f"mesh {self} has more than one -1; only one size can be inferred.")

    @classmethod
    def parse(cls, text: str) -> Mesh:
        if not isinstance(text, str):
            raise UsageError(f"mesh {text!r} must be text, such as 'dp=-1,tp=4'.")
        axes = []
        for part in text.split(","):
            match = _AXIS.fullmatch(part)
            if not match:
                raise UsageError(
                    f"can't read mesh {text!r}: {part.strip()!r} is not NAME=SIZE.\n"
                    "Write it like this: dp=-1,tp=4"
                )
            axes.append(Axis(match[1], int(match[2])))
        return cls(tuple(axes))

    def __str__(self) -> str:
        return ",".join(f"{axis.name}={axis.size}" for axis in self.axes)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @cached_property
    def size(self) -> int:
        """The number of devices; while an axis is still -1, the fewest that would do."""
        return abs(math.prod(self.shape))

    def fits(self, devices: int) -> bool:
        return devices % self.size == 0 if INFERRED in self.shape else devices == self.size

    def resolve(self, devices: int) -> Mesh:
        """This mesh over exactly `devices` devices, with its -1 filled in."""
        if not self.fits(devices):
            raise UsageError(f"{self.need()}, but the job has {devices}.")
        inferred = devices // self.size
        return Mesh(tuple(Axis(a.name, inferred) if a.size == INFERRED else a for a in self.axes))

    def with_inferred(self, name: str) -> Mesh:
        """This mesh with -1 as the size of the named axis."""
        return Mesh(tuple(Axis(name, INFERRED) if a.name == name else a for a in self.axes))

    def need(self) -> str:
        multiple = "a multiple of " if INFERRED in self.shape else ""
        return f"mesh {self} needs {multiple}{count(self.size, 'device')}"

    def coords(self, device: int) -> dict[str, int]:
        return {axis.name: device // self._strides[axis.name] % axis.size for axis in self.axes}

    def group(self, device: int, names: Sequence[str]) -> list[int]:
        """The devices that differ from `device` only along the named axes, ascending."""
        for name in names:
            if name not in self.names:
                raise UsageError(f"mesh {self} has no axis {name!r}.")
        coords = self.coords(device)
        offsets = (
            [
                position * self._strides[axis.name]
                for position in (range(axis.size) if axis.name in names else [coords[axis.name]])
            ]
            for axis in self.axes
        )
        return [sum(terms) for terms in product(*offsets)]

    def groups(self, names: Sequence[str]) -> list[list[int]]:
        """Every group along the named axes. Together they hold each device once."""
        others = [name for name in self.names if name not in names]
        return [self.group(first, names) for first in self.group(0, others)]

    @cached_property
    def _strides(self) -> dict[str, int]:
        return {name: math.prod(self.shape[index + 1 :]) for index, name in enumerate(self.names)}


DEFAULT_MESH = Mesh((Axis("dp", INFERRED),))

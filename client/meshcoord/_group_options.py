"""How groups are made: from the job's flags, then `init()`, then each call."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import JobSpec
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.rules.compatibility import LAZY_WITH_SPLIT

# For every axis, for some axes by name, or left to the default.
Switch = bool | Mapping[str, bool] | None


@dataclass(frozen=True)
class GroupOptions:
    eager: Switch = None
    split: Switch = None
    backend: str | None = None
    timeout: float | None = None
    # What holds where these say nothing.
    outer: GroupOptions | None = None

    def check(self, mesh: Mesh | None) -> GroupOptions:
        """Refuse options that can't be met. `mesh` has the axes that may be named, if any."""
        for name, switch in (("eager", self.eager), ("split", self.split)):
            by_axis = switch if isinstance(switch, Mapping) and mesh else {}
            values = by_axis.values() if switch is by_axis else [switch]
            if not all(value is None or isinstance(value, bool) for value in values):
                forms = "True, False, or a dict of those by axis" if mesh else "True or False"
                raise UsageError(f"{name}={switch!r} must be {forms}.")
            if mesh and (unknown := by_axis.keys() - set(mesh.names)):
                raise UsageError(f"{name}= names axis {min(unknown)!r}, but the mesh is {mesh}.")
        for axis in mesh.names if mesh else [None]:
            if _on(self.split, axis) and not self.is_eager([axis]):
                raise UsageError(f"axis {axis}: {LAZY_WITH_SPLIT}" if axis else LAZY_WITH_SPLIT)
        return self

    def is_eager(self, axes: Sequence[str | None] = (None,)) -> bool:
        return all(self._look_up("eager", axis) is not False for axis in axes)

    def wants_split(self, axes: Sequence[str | None] = (None,)) -> bool | None:
        """Whether to split this group. None leaves it to what the backend can do."""
        wishes = {self._look_up("split", axis) for axis in axes}
        if not self.is_eager(axes) or False in wishes:
            return False
        # What was said for the job gives way to a call that names another backend.
        insists = any(_on(self.split, axis) for axis in axes) or not (self.outer and self.backend)
        return True if True in wishes and insists else None

    def within(self, outer: GroupOptions) -> GroupOptions:
        return GroupOptions(
            self.eager, self.split, self.backend, self.timeout or outer.timeout, outer
        )

    def _look_up(self, name: str, axis: str | None) -> bool | None:
        own = _on(getattr(self, name), axis)
        return self.outer._look_up(name, axis) if own is None and self.outer else own


def for_job(asked: GroupOptions, spec: JobSpec | None, mesh: Mesh) -> GroupOptions:
    """What `init()` was given, which may fill in for the job's flags but not contradict them."""
    if spec is None:
        return asked.check(mesh)
    flags = {"eager": ("--lazy", "--eager"), "split": ("--no-split", "--split")}
    merged: dict[str, Any] = {}
    for name, spellings in flags.items():
        flag, switch = getattr(spec, name), getattr(asked, name)
        merged[name] = switch if flag is None else flag
        if flag is not None and any(_on(switch, axis) == (not flag) for axis in mesh.names):
            raise UsageError(f"init({name}={switch!r}) contradicts meshrun's {spellings[flag]}.")
    asked.check(mesh)
    return GroupOptions(merged["eager"], merged["split"], asked.backend, asked.timeout).check(mesh)


def seconds(timeout: Any) -> float | None:
    """A timeout in seconds, from a number or from a timedelta as torch takes."""
    value = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
    if value is None:
        return None
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise UsageError(f"timeout={timeout!r} must be a number of seconds above 0.")
    return float(value)


def _on(switch: Switch, axis: str | None) -> bool | None:
    if isinstance(switch, Mapping):
        return None if axis is None else switch.get(axis)
    return switch

"""What `restore()` returns."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Snapshot:
    """A restored snapshot: the `step` at which it was taken, and the `state` as it was then.

    `left` names the values that this rank has as the script made them, as after a resize.
    """

    step: int
    state: Any = field(repr=False)
    left: tuple[str, ...] = ()

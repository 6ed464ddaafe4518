"""Where a value is in the script's state, and what follows from that."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from meshcoord._snapshots.values.containers import Path
from meshcoord._snapshots.values.stateful import Stateful


class Place(NamedTuple):
    path: Path
    # The object whose state dict it is in, if any, and its path within that.
    owner: Stateful | None = None
    within: Path = ()

    def of(self, key: Hashable) -> Place:
        return Place((*self.path, key), self.owner, (*self.within, key))

    def inside(self, owner: Stateful) -> Place:
        return Place(self.path, owner)

    @property
    def is_fixed(self) -> bool:
        """Whether the script decides what is here. An object may decide for itself."""
        return not self.owner or self.owner.fixes(self.within)

    @property
    def is_in_model(self) -> bool:
        return bool(self.owner and self.owner.is_of_model)

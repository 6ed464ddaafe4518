"""Where a value is in the state that is being restored, and what follows from that."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from meshcoord._snapshots.values.arrays import Array, describe
from meshcoord._snapshots.values.containers import Path, name_of
from meshcoord._snapshots.values.stateful import Stateful
from meshcoord_protocol.errors import SnapshotMismatch

# Changes the script's value or makes a new one, and returns it.
Load = Callable[[], Any]
# Where the script has no value yet, as an optimizer has no state before its first step.
ABSENT: Any = object()


class Place(NamedTuple):
    path: Path
    # The object whose state dict it is in, if any, and its path within that.
    owner: Stateful | None = None
    within: Path = ()

    def of(self, key: Hashable) -> Place:
        return Place((*self.path, key), self.owner, (*self.within, key))

    @property
    def is_fixed(self) -> bool:
        """Whether the script decides what is here. An object may decide for itself."""
        return not self.owner or self.owner.fixes(self.within)

    @property
    def is_in_model(self) -> bool:
        return bool(self.owner and self.owner.is_of_model)

    def describe(self, live: Any) -> Array | None:
        try:
            return describe(live)
        except ValueError as why:
            raise self.mismatch(str(why)) from None

    def mismatch(self, why: str) -> SnapshotMismatch:
        return SnapshotMismatch(f"the snapshot doesn't fit the script: {name_of(self.path)} {why}.")

"""Objects that give and take their state through `state_dict` and `load_state_dict`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from enum import IntEnum
from typing import Any, NamedTuple

from meshcoord._snapshots.values.arrays import Array
from meshcoord._snapshots.values.containers import Path


class Role(IntEnum):
    """How sure we are that an array is part of the model, or of its optimizer."""

    DATA = 0
    # Floats that the script has put into the state itself.
    LOOSE = 1
    # A module's buffers of floats. Training can go on with NaN in these, as in a batch norm's.
    BUFFER = 2
    # Floats in an object that isn't a loader.
    HELD = 3
    WEIGHT = 4


class Saved(NamedTuple):
    """What an object is told of the snapshot, before anything is loaded."""

    notes: dict[str, Any]
    # The mesh is as it was, and these are this very rank's.
    is_own: bool
    # The script's whole state.
    state: Any


class Stateful:
    """An object of which we know nothing more. Paths are those within its state dict."""

    # It is a model or its optimizer, of which a rank's place in the mesh decides its share.
    is_of_model = False
    # Its state dict is made without running anything that has effects, as starting a loader has.
    is_safe_to_ask = False
    # Its state means the same on any number of ranks.
    suits_any_mesh = False
    # After a change of mesh, every rank gets the first old rank's state.
    is_first_ranks = False

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    # For snapshot().

    def state(self) -> Any:
        return self.wrapped.state_dict()

    def notes(self, state: Any) -> dict[str, Any]:
        """What `expect` will need besides, as JSON. `state` is the script's whole state."""
        return {}

    def role(self, path: Path) -> Role:
        is_loader = any(hasattr(type(self.wrapped), name) for name in ("__iter__", "__next__"))
        return Role.DATA if is_loader else Role.HELD

    def owns(self, path: Path, array: Array) -> bool:
        """Whether this is a parameter, a buffer or an optimizer's state, which may be written."""
        return False

    def changes_only_in_step(self, path: Path) -> bool:
        """Whether it is for an optimizer's `step()` alone to change the tensor at this path."""
        return False

    # For restore().

    def watch(self) -> None:
        """Called before training starts, and changes nothing that the script could notice."""

    def settings(self) -> dict[str, Any]:
        """Where an edit of the script would show. It runs none of the object's code."""
        return dict(getattr(self.wrapped, "__dict__", {}))

    def expect(self, saved: Saved) -> str:
        """Get ready to load, and say what won't be as it was, if anything. Raises Misfit."""
        return ""

    def fixes(self, path: Path) -> bool:
        """Whether the script decides what is at this path, and its shape."""
        return False

    def can_change(self, path: Path, role: Role) -> bool:
        """Whether `load` can add or remove what is at a path that it fixes."""
        return False

    def share(self, path: Path) -> Collection[Hashable] | None:
        """This rank's keys, if ranks divide those of the dict at this path among themselves."""
        return None

    def follows_first_rank(self, path: Path) -> bool:
        """Whether, where ranks differ at this path, the first one's value will do for all."""
        # Each rank's batch norms estimate the same thing from other batches.
        return bool(path) and str(path[-1]).rpartition(".")[2] in ("running_mean", "running_var")

    def like(self, path: Path) -> Any:
        """The tensor whose sharding a missing one at this path should have."""
        return None

    def load(self, state: Any) -> None:
        self.wrapped.load_state_dict(state)


class Bookkeeping(NamedTuple):
    """A training loop's counters and the like. A checkpoint would have the first rank's."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


class KeptBooks(Stateful):
    """The `Stateful` for `Bookkeeping`."""

    suits_any_mesh = is_first_ranks = True

    def role(self, path: Path) -> Role:
        return Role.DATA

"""Objects that give and take their state through `state_dict` and `load_state_dict`."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from meshcoord._snapshots.values.containers import Path


class Stateful:
    # The errors with which it says that a state doesn't fit it.
    refusals: tuple[type[Exception], ...] = ()
    # It is a model or its optimizer, of which a rank's place in the mesh decides its share.
    is_of_model = False

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    def state(self) -> Any:
        return self.wrapped.state_dict()

    def notes(self) -> Any:
        """What else `load` will need, as JSON."""
        return None

    def fixes(self, path: Path) -> bool:
        """Whether what is at this path of its state is there, and of one shape, from the start."""
        return False

    def follows_first_rank(self, path: Path) -> bool:
        """Whether, where ranks differ at this path, the first one's value will do for all."""
        # Each rank's batch norms estimate the same thing from other batches.
        return bool(path) and str(path[-1]).rpartition(".")[2] in ("running_mean", "running_var")

    def why_unfit(self, notes: Any) -> str:
        """Why it can't take the state of the object that gave these notes. Empty if it can."""
        return ""

    def like(self, path: Path) -> Any:
        """The tensor whose sharding a missing one at this path of its state should have."""
        return None

    def load(self, state: Any, notes: Any) -> None:
        self.wrapped.load_state_dict(state)
        if isinstance(self.wrapped, Iterable):
            # This makes a loader start its iterator now. That draws from torch's generator, which
            # an undisturbed run wouldn't do, and which we have yet to restore.
            self.state()


def as_stateful(value: Any) -> Stateful | None:
    if isinstance(value, type) or not all(
        callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict")
    ):
        return None
    if "torch" in sys.modules:
        known: Stateful | None = import_module("meshcoord._runtimes.torch.stateful").wrap(value)
        return known or Stateful(value)
    return Stateful(value)

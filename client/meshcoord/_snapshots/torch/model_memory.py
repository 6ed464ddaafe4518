"""Which tensors are the memory of a parameter or of an optimizer's state.

Nothing else tells, when they come in a wrapper's state dict or by themselves.
"""

from __future__ import annotations

import gc
import weakref
from functools import cache
from typing import Any

import torch

from meshcoord._snapshots.torch import dtensors
from meshcoord._snapshots.values.arrays import Array


class ModelMemory:
    """As it is when this is made."""

    def __init__(self) -> None:
        tensors = []
        for each in (reference() for reference in _parameters_and_optimizers()):
            if isinstance(each, torch.optim.Optimizer):
                state = vars(each).get("state")
                states = state.values() if isinstance(state, dict) else ()
                tensors += [t for its in states if isinstance(its, dict) for t in its.values()]
            else:
                tensors.append(each)
        dense = (each for each in tensors if dtensors.is_dense(dtensors.local_or_whole(each)))
        self._known = {(dtensors.local_or_whole(t).data_ptr(), tuple(t.shape)) for t in dense}

    def __contains__(self, array: Array) -> bool:
        return bool(array.memory and (array.memory.start, array.shape) in self._known)


@cache
def _parameters_and_optimizers() -> list[weakref.ref[Any]]:
    """All that the process has. Looking takes a while, so it is done once for each attempt."""
    kinds = (torch.Tensor, torch.optim.Optimizer)
    found = (each for each in gc.get_objects() if issubclass(type(each), kinds))
    wanted = (torch.nn.Parameter, torch.optim.Optimizer)
    return [weakref.ref(each) for each in found if isinstance(each, wanted)]


look_again = _parameters_and_optimizers.cache_clear

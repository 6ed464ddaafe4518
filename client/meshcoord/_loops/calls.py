"""Passing a call of `train()` or `fit()` that had ended before the restart.

After a restart in its second call, a script comes to its first again. What that left behind must
be as it was, since the script may evaluate or save it. So later snapshots carry each call's end.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.utils import _pytree as pytree

from meshcoord._snapshots.values import generators
from meshcoord._snapshots.values.stateful import Bookkeeping

# For all calls together. Every rank holds its own, and copies them into every snapshot.
MOST_BYTES = 2**30

# The state at the end of each call, by the call's name. None for one that is too large or sharded.
ends: dict[str, Any] = {}
books = Bookkeeping(lambda: dict(ends), ends.update)


def keep_end(name: str, objects: dict[str, Any]) -> None:
    states = {key: each.state_dict() for key, each in _with_generators(objects).items()}
    tensors = [each for each in pytree.tree_leaves([states, ends]) if torch.is_tensor(each)]
    are_plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in tensors)
    is_small = sum(each.numel() * each.element_size() for each in tensors) <= MOST_BYTES
    ends[name] = pytree.tree_map(_copied, states) if are_plain and is_small else None


def load_end(name: str, objects: dict[str, Any]) -> None:
    states = pytree.tree_map(_copied, ends[name])
    for key, each in _with_generators(objects).items():
        if key in states:
            each.load_state_dict(states[key])


def _with_generators(objects: dict[str, Any]) -> dict[str, Any]:
    return objects | generators.generators(generators.in_use())


def _copied(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)

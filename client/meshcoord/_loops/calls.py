"""Telling a script's calls of `train()` or `fit()` apart, and passing one that has ended before.

After a restart in its second call, a script comes to its first again. What that left behind must
be as it was, since the script may evaluate or save it. So later snapshots carry each call's end.
"""

from __future__ import annotations

import copy
import dis
import inspect
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree
from xxhash import xxh3_64_hexdigest

from meshcoord._snapshots.values import generators, plain
from meshcoord._snapshots.values.stateful import Bookkeeping
from meshcoord_protocol.failure import is_library_file

# For all calls together. Every rank holds its own, and copies them into every snapshot.
MOST_BYTES = 2**30
_STORES = ("STORE_NAME", "STORE_FAST", "STORE_GLOBAL", "STORE_DEREF")

_begun = Counter[str]()
# The state at the end of each call, by the call's name. None for one that is too large or sharded.
ends: dict[str, Any] = {}
books = Bookkeeping(lambda: dict(ends), ends.update)


def name_next(settings: Any) -> str:
    """A number wouldn't do: after a restart, a script may leave out a call that has its result."""
    name = xxh3_64_hexdigest(ascii([sys.argv, settings, list(_whereabouts())]).encode())
    _begun[name] += 1
    return f"{name}-{_begun[name]}"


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


def _whereabouts() -> Iterator[Any]:
    """The script's lines that lead here, and the values of their loops, such as a fold's number."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if is_library_file(frame.f_code.co_filename) or __package__ in frame.f_globals["__name__"]:
            continue
        yield frame.f_lineno
        is_target = False
        for each in dis.get_instructions(frame.f_code):
            if each.opname == "FOR_ITER":
                is_target = each.offset < frame.f_lasti < each.argval
            elif is_target and each.opname.startswith(_STORES):
                names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
                yield from filter(plain.is_scalar, map(frame.f_locals.get, names))
            elif each.opname != "UNPACK_SEQUENCE":
                is_target = False

"""All that a script could tell of a state, in a form that can be compared."""

import dataclasses
import random
from collections import defaultdict, deque
from collections.abc import Mapping

import numpy
import torch


def shown(value):
    kind = type(value).__name__
    if hasattr(type(value), "state_dict"):
        return kind, shown(dict(value.state_dict()))
    if isinstance(value, torch.Tensor):
        dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
        traits = (value.dtype, value.layout, value.shape, value.requires_grad)
        return kind, traits, repr(dense.tolist())
    if isinstance(value, numpy.ndarray):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        factory = value.default_factory if isinstance(value, defaultdict) else None
        items = [(repr(key), shown(each)) for key, each in value.items()]
        return kind, factory and repr(factory()), items
    if isinstance(value, list | tuple | deque):
        return kind, getattr(value, "maxlen", None), list(map(shown, value))
    if isinstance(value, set | frozenset):
        return kind, sorted(map(repr, value))
    if dataclasses.is_dataclass(value):
        return kind, [shown(getattr(value, each.name)) for each in dataclasses.fields(value)]
    if isinstance(value, torch.Generator):
        return kind, value.get_state().tolist()
    if isinstance(value, random.Random):
        return kind, value.getstate()
    if isinstance(value, numpy.random.Generator):
        return kind, shown(value.bit_generator.state), repr(value.bit_generator.seed_seq)
    if isinstance(value, numpy.random.RandomState):
        return kind, shown(value.get_state(legacy=False))
    return kind, shown(vars(value)) if " at 0x" in repr(value) else repr(value)


class Holder:
    """An object of the script's own, which takes what it is given as it is."""

    def __init__(self, **held):
        self.held = held

    def state_dict(self):
        return self.held

    def load_state_dict(self, state):
        self.held = state

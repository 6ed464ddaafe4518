"""The `Stateful` for each kind of object in a script that uses torch."""

from __future__ import annotations

import gc
import sys
import weakref
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import torch

from meshcoord._snapshots.torch import deepspeed, dtensors
from meshcoord._snapshots.torch.modules import Module
from meshcoord._snapshots.torch.optimizers import Optimizer, Redundancy
from meshcoord._snapshots.values.arrays import Array
from meshcoord._snapshots.values.containers import Path
from meshcoord._snapshots.values.stateful import Saved, Stateful

# A smaller tensor is cheaper to make again than to find among the models' own.
_LEAST_BYTES_IN_PLACE = 2**20


class _Other(Stateful):
    """It may be a loader or hold one, or give the state dicts of a model and its optimizer."""

    def notes(self, state: Any) -> dict[str, Any]:
        return {"loaders": {name: each.notes() for name, each in self._loaders.items()}}

    def owns(self, path: Path, array: Array) -> bool:
        memory = array.memory if array.library == "torch" else None
        if not memory or memory.end - memory.start < _LEAST_BYTES_IN_PLACE:
            return False
        return (memory.start, array.shape) in self._models_memory

    def watch(self) -> None:
        _parameters_and_optimizers.cache_clear()
        for loader in self._loaders.values():
            loader.watch()

    def expect(self, saved: Saved) -> str:
        notes = saved.notes.get("loaders", {}) if saved.is_own else {}
        caveats = [each.expect(notes.get(name)) for name, each in self._loaders.items()]
        return next(filter(None, caveats), "")

    def load(self, state: Any) -> None:
        super().load(state)
        for loader in self._loaders.values():
            loader.on_loaded()

    @cached_property
    def _loaders(self) -> dict[str, Any]:
        if "torchdata.stateful_dataloader" not in sys.modules:
            return {}
        return dict(import_module("meshcoord._snapshots.torch.loaders").find(self.wrapped))

    @cached_property
    def _models_memory(self) -> set[tuple[int, tuple[int, ...]]]:
        tensors = []
        for each in (reference() for reference in _parameters_and_optimizers()):
            if isinstance(each, torch.optim.Optimizer):
                states = (s for s in vars(each).get("state", {}).values() if isinstance(s, dict))
                tensors += [value for state in states for value in state.values()]
            else:
                tensors.append(each)
        plain = (t for t in tensors if dtensors.is_dense(dtensors.local_or_whole(t)))
        return {(dtensors.local_or_whole(t).data_ptr(), tuple(t.shape)) for t in plain}


class _Schedule(Stateful):
    suits_any_mesh = True


@cache
def _parameters_and_optimizers() -> list[weakref.ref[Any]]:
    """All that the process has. Nothing else tells whose tensors an object's state dict holds."""
    kinds = (torch.Tensor, torch.optim.Optimizer)
    found = (each for each in gc.get_objects() if issubclass(type(each), kinds))
    wanted = (torch.nn.Parameter, torch.optim.Optimizer)
    return [weakref.ref(each) for each in found if isinstance(each, wanted)]


def wrap(value: Any) -> Stateful:
    if _is_one(value, "deepspeed.runtime.engine", "DeepSpeedEngine"):
        return deepspeed.Engine(value)
    if _is_one(value, "deepspeed.runtime.base_optimizer", "ZeROOptimizer"):
        return deepspeed.ZeroOptimizer(value)
    if _is_one(value, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        return Redundancy(value)
    if isinstance(value, torch.optim.Optimizer):
        return Optimizer(value)
    if isinstance(value, torch.nn.Module):
        return Module(value)
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler):
        return _Schedule(value)
    return _Other(value)


def _is_one(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))

"""The `Stateful` for each kind of object in a script that uses torch."""

from __future__ import annotations

import contextlib
import sys
from functools import cached_property
from importlib import import_module
from typing import Any

import torch

from meshcoord._snapshots.torch import deepspeed, model_memory
from meshcoord._snapshots.torch.modules import Module
from meshcoord._snapshots.torch.optimizers import Optimizer, Redundancy
from meshcoord._snapshots.values.arrays import Array
from meshcoord._snapshots.values.containers import Path
from meshcoord._snapshots.values.stateful import Role, Saved, Stateful

# A model's smaller tensors are made again, which spares asking its wrapper for them.
_LEAST_BYTES_IN_PLACE = 2**20


class _Other(Stateful):
    """It may be a loader or hold one, or give the state dicts of a model and its optimizer."""

    def state(self) -> Any:
        if idle := [loader for loader in self._loaders.values() if loader.is_idle]:
            # A wrapper that looks into its loader's state needs the real one, and starts it.
            with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
                for loader in idle:
                    stack.enter_context(loader.not_starting())
                return super().state()
        return super().state()

    def role(self, path: Path) -> Role:
        held = getattr(self.wrapped, "__dict__", {}).values()
        is_trainer = any(isinstance(each, torch.nn.Module | torch.optim.Optimizer) for each in held)
        return Role.HELD if is_trainer else super().role(path)

    def notes(self, state: Any) -> dict[str, Any]:
        return {"loaders": {name: each.notes() for name, each in self._loaders.items()}}

    def owns(self, path: Path, array: Array) -> bool:
        memory = array.memory if array.library == "torch" else None
        if not memory or memory.end - memory.start < _LEAST_BYTES_IN_PLACE:
            return False
        return array in self._models_memory

    def watch(self) -> None:
        for loader in self._loaders.values():
            loader.watch()

    def expect(self, saved: Saved) -> str:
        notes = saved.notes.get("loaders", {}) if saved.is_own else {}
        caveats = [each.expect(notes.get(name)) for name, each in self._loaders.items()]
        return next(filter(None, caveats), "")

    def load(self, state: Any) -> None:
        for loader in self._loaders.values():
            loader.forget_loaded_state()
        super().load(state)
        for loader in self._loaders.values():
            loader.on_loaded()

    @cached_property
    def _loaders(self) -> dict[str, Any]:
        if "torchdata.stateful_dataloader" not in sys.modules:
            return {}
        return dict(import_module("meshcoord._snapshots.torch.loaders").find(self.wrapped))

    @cached_property
    def _models_memory(self) -> model_memory.ModelMemory:
        return model_memory.ModelMemory()


class _Schedule(Stateful):
    suits_any_mesh = True

    def notes(self, state: Any) -> dict[str, Any]:
        return {"class": type(self.wrapped).__name__}

    def expect(self, saved: Saved) -> str:
        ours = type(self.wrapped).__name__
        theirs = saved.notes.get("class", ours)
        return "" if ours == theirs else f"is {ours} in the script, and gets the state of {theirs}."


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

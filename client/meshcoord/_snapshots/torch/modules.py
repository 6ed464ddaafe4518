"""What snapshots must know of torch's modules, beyond their state dicts."""

from __future__ import annotations

import sys
from collections import OrderedDict
from functools import cached_property
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from meshcoord._snapshots.errors import Misfit
from meshcoord._snapshots.torch import ddp_buckets
from meshcoord._snapshots.values.arrays import Array
from meshcoord._snapshots.values.containers import Path
from meshcoord._snapshots.values.stateful import Role, Saved, Stateful

_LOADING = ("load_state_dict", "_load_from_state_dict")


class Module(Stateful):
    is_of_model = is_safe_to_ask = suits_any_mesh = True

    def __init__(self, wrapped: Any) -> None:
        super().__init__(wrapped)
        # Wrappers rename the keys of a state dict, so only their last parts can be relied on.
        self._parameter_names, self._buffer_names = set[str](), set[str]()
        for module in wrapped.modules():
            _check_can_be_kept(module)
            self._parameter_names.update(module._parameters)
            self._buffer_names.update(module._buffers)
        # torch.compile puts a module around it.
        outermost = (wrapped, *wrapped.children())
        self._ddp = next((m for m in outermost if isinstance(m, DistributedDataParallel)), None)
        self._gradient_order: list[int] = []
        self._own: Any = {}

    def state(self) -> Any:
        self._own = self.wrapped.state_dict()
        # Without its metadata, which are the same at every step.
        return dict(self._own) if isinstance(self._own, dict) else self._own

    def notes(self, state: Any) -> dict[str, Any]:
        """After its first step, DDP regroups its buckets, which changes the order of its sums."""
        return {"gradient_order": ddp_buckets.gradient_order(self._ddp)} if self._ddp else {}

    def role(self, path: Path) -> Role:
        if not path:  # A module with no parameters, such as a metric, has the role of its buffers.
            return Role.WEIGHT if self._parameter_names else Role.DATA
        return Role.WEIGHT if _last_name(path) in self._parameter_names else Role.BUFFER

    def owns(self, path: Path, array: Array) -> bool:
        name = _last_name(path)
        return name in self._parameter_names or name in self._buffer_names

    def changes_only_in_step(self, path: Path) -> bool:
        name = _last_name(path)
        return len(path) == 1 and name in self._parameter_names and name not in self._buffer_names

    def settings(self) -> dict[str, Any]:
        return {}

    def expect(self, saved: Saved) -> str:
        order = saved.notes.get("gradient_order") if self._ddp and saved.is_own else None
        if order is not None and (why := ddp_buckets.why_no_replay(self._ddp, order)):
            return f"may round the sums of its next step in another way, since {why}."
        self._gradient_order = order or []
        return ""

    def fixes(self, path: Path) -> bool:
        return not path or (len(path) == 1 and _last_name(path) != "_extra_state")

    def can_change(self, path: Path, role: Role) -> bool:
        module, _ = self._holder_of(path[0])
        is_buffer = module is not None and role is not Role.WEIGHT
        return is_buffer or any(map(_loads_in_its_own_way, self._along(path[0])))

    def follows_first_rank(self, path: Path) -> bool:
        """DDP gives every rank the first one's buffers before each forward pass."""
        is_broadcast = self._ddp and self._ddp.will_sync_module_buffers()
        is_buffer = _last_name(path) in self._buffer_names - self._parameter_names
        return bool(is_broadcast and is_buffer) or super().follows_first_rank(path)

    def load(self, state: Any) -> None:
        for key in [*state, *(key for key in self._own if key not in state)]:
            if state.get(key) is not self._own.get(key):
                self._make_room(key, state.get(key))
        ordered: Any = OrderedDict(state)
        if hasattr(self._own, "_metadata"):
            ordered._metadata = self._own._metadata
        try:
            self.wrapped.load_state_dict(ordered)
        except RuntimeError as error:
            if state.keys() == self._own.keys():
                raise
            raise Misfit(f"refuses its saved state: {error}") from error
        if self._gradient_order:
            ddp_buckets.replay(self._ddp, self._gradient_order)

    def _make_room(self, key: Any, restored: Any) -> None:
        """For what wasn't loaded in place. It has changed its shape, or shared its memory."""
        module, name = self._holder_of(key)
        if module is None or not (restored is None or isinstance(restored, torch.Tensor)):
            return
        if name in module._buffers:
            module._buffers[name] = restored
        elif restored is None:
            return
        elif (parameter := module._parameters.get(name)) is not None:
            is_lazy = torch.nn.parameter.is_lazy(parameter)
            if not is_lazy and (parameter.shape, parameter.dtype) != (
                restored.shape,
                restored.dtype,
            ):
                parameter.data = restored
        elif key not in self._own and not any(map(_loads_in_its_own_way, self._along(key))):
            vars(module).pop(name, None)
            module.register_buffer(name, restored)

    def _holder_of(self, key: Any) -> tuple[Any, str]:
        prefix, _, name = str(key).rpartition(".")
        return self._modules.get(prefix), name

    def _along(self, key: Any) -> list[Any]:
        parts = str(key).split(".")
        prefixes = (".".join(parts[:length]) for length in range(len(parts)))
        return [self._modules[prefix] for prefix in prefixes if prefix in self._modules]

    @cached_property
    def _modules(self) -> dict[str, Any]:
        """By their prefixes in the state dict, which has no activation checkpointing's wrappers."""
        named = self.wrapped.named_modules(remove_duplicate=False)
        return {_unwrapped(name): module for name, module in named}


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_checkpoint_wrapped_module")


def _last_name(path: Path) -> str:
    return str(path[0]).rpartition(".")[2] if path else ""


def _loads_in_its_own_way(module: Any) -> bool:
    kind = type(module)
    overrides = any(getattr(kind, name) is not getattr(torch.nn.Module, name) for name in _LOADING)
    return overrides or bool(module._load_state_dict_pre_hooks)


def _check_can_be_kept(module: Any) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and isinstance(module, fsdp.FullyShardedDataParallel):
        raise ValueError(
            "is sharded by FSDP1, whose state dict gathers the whole model on every rank. Use "
            "fully_shard()"
        )
    if "deepspeed" in sys.modules and any(hasattr(p, "ds_id") for p in module._parameters.values()):
        raise ValueError(
            "is partitioned by ZeRO-3, so its state dict has empty weights. Use stage 1 or 2. If "
            "all its weights are trained and it has no buffers, its optimizer alone will do"
        )

"""What snapshots must know of torch's modules and optimizers, beyond their state dicts."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from meshcoord._runtimes.torch import ddp_buckets
from meshcoord._snapshots.values.containers import Path
from meshcoord._snapshots.values.stateful import Stateful


class _Module(Stateful):
    is_of_model = True

    def fixes(self, path: Path) -> bool:
        return not any(str(key).endswith("_extra_state") for key in path)

    def load(self, state: Any, notes: Any) -> None:
        self.wrapped.load_state_dict(state)


class _Ddp(_Module):
    """After its first step, DDP regroups its buckets, which changes the order of its sums."""

    def __init__(self, wrapped: Any, ddp: Any) -> None:
        super().__init__(wrapped)
        self._ddp = ddp

    def notes(self) -> Any:
        return ddp_buckets.gradient_order(self._ddp)

    def load(self, state: Any, notes: Any) -> None:
        super().load(state, notes)
        if notes:
            ddp_buckets.replay(self._ddp, notes)


class _Optimizer(Stateful):
    is_of_model = True
    refusals = (ValueError,)

    def notes(self) -> Any:
        return type(self.wrapped).__name__

    def why_unfit(self, notes: Any) -> str:
        is_another = isinstance(notes, str) and notes != self.notes()
        return f"is {self.notes()} in the script, but {notes} in the snapshot" if is_another else ""

    def like(self, path: Path) -> Any:
        match path:
            case ("state", int(index), *_) if index < len(parameters := self._parameters()):
                return parameters[index]
        return None

    def load(self, state: Any, notes: Any) -> None:
        self.wrapped.load_state_dict(state)
        # That has cast each tensor to its parameter's dtype, even a master copy in fp32.
        for index, parameter in enumerate(self._parameters()):
            loaded = self.wrapped.state.get(parameter, {})
            for key, saved in state.get("state", {}).get(index, {}).items():
                now = loaded.get(key)
                if torch.is_tensor(saved) and torch.is_tensor(now) and now.dtype != saved.dtype:
                    loaded[key] = saved.to(now.device)

    def _parameters(self) -> list[Any]:
        groups = getattr(self.wrapped, "param_groups", ())
        return [parameter for group in groups for parameter in group["params"]]


def wrap(value: Any) -> Stateful | None:
    if isinstance(value, torch.optim.Optimizer):
        return _Optimizer(value)
    if not isinstance(value, torch.nn.Module):
        return None
    # torch.compile puts a module around it.
    ddp = next(
        (m for m in (value, *value.children()) if isinstance(m, DistributedDataParallel)), None
    )
    return _Ddp(value, ddp) if ddp else _Module(value)

"""DeepSpeed's engine, and its ZeRO optimizers. This uses their attributes, which aren't public."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from meshcoord._snapshots.errors import Misfit
from meshcoord._snapshots.values.arrays import Array
from meshcoord._snapshots.values.containers import Path
from meshcoord._snapshots.values.stateful import Role, Saved, Stateful

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


class Engine(Stateful):
    """Its own state dict has only the module, which the next step would overwrite from the
    optimizer's master weights."""

    is_of_model = is_safe_to_ask = suits_any_mesh = True

    def state(self) -> Any:
        names = ("module", "optimizer", "lr_scheduler", *_COUNTERS)
        return {name: getattr(self.wrapped, name) for name in names}

    def role(self, path: Path) -> Role:
        return Role.WEIGHT

    def settings(self) -> dict[str, Any]:
        return _settings_of(self.wrapped.optimizer)

    def load(self, state: Any) -> None:
        for name in _COUNTERS:
            setattr(self.wrapped, name, state[name])


class ZeroOptimizer(Stateful):
    is_of_model = True

    def __init__(self, wrapped: Any) -> None:
        if getattr(wrapped, "elastic_checkpoint", False):
            raise ValueError(
                "has elastic_checkpoint, and so can load only all ranks' states at once"
            )
        if getattr(wrapped, "swap_optimizer", False):
            raise ValueError("keeps its state on NVMe, where its state dict doesn't reach")
        super().__init__(wrapped)

    def role(self, path: Path) -> Role:
        return Role.WEIGHT

    def owns(self, path: Path, array: Array) -> bool:
        return array.library == "torch" and "param_groups" not in path

    def settings(self) -> dict[str, Any]:
        return _settings_of(self.wrapped)

    def expect(self, saved: Saved) -> str:
        if not saved.is_own:
            raise Misfit("is one of DeepSpeed's, whose partitions can't be divided anew")
        return ""

    def load(self, state: Any) -> None:
        # It takes every rank's state, and reads its own.
        ranks = dist.get_world_size(self.wrapped.dp_process_group)
        self.wrapped.load_state_dict([state] * ranks, load_from_fp32_weights=True)


def _settings_of(optimizer: Any) -> dict[str, Any]:
    groups = getattr(optimizer, "param_groups", ())
    return {"param_groups": {n: group | {"params": None} for n, group in enumerate(groups)}}

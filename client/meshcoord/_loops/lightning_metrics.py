"""What `self.log()` has gathered, which a scheduler may monitor. This uses private API."""

from __future__ import annotations

from typing import Any

import torch

from meshcoord._loops.overrides import Overrides

_LATEST = "_callback_metrics", "_logged_metrics", "_progress_bar_metrics"
_OF_CONNECTOR = *_LATEST, "_first_loop_iter", "_current_fx"
_SUMS = "value", "cumulated_batch_size", "_update_count"


class LoggedMetrics:
    def __init__(self, trainer: Any, overrides: Overrides) -> None:
        self._trainer, self._connector = trainer, trainer._logger_connector
        self._results = trainer.fit_loop.epoch_loop._results
        # Only `log()` can make a metric, so each restored one waits for its next value.
        self._waiting: dict[str, Any] = {}
        self._epoch = -1
        overrides.add(self._results, "update_metrics", self._update)

    def state_dict(self) -> dict[str, Any]:
        sums = {
            key: {name: vars(metric)[name] for name in _SUMS if name in vars(metric)}
            for key, metric in self._results.items()
            if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
        }
        return {
            "connector": {name: getattr(self._connector, name) for name in _OF_CONNECTOR},
            "sums": self._still_waiting() | sums,
            "epoch": self._trainer.current_epoch,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._connector).update(state["connector"])
        self._waiting, self._epoch = dict(state["sums"]), state["epoch"]

    def _still_waiting(self) -> dict[str, Any]:
        return self._waiting if self._trainer.current_epoch == self._epoch else {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update(self, usual: Any, key: str, *arguments: Any) -> None:
        if self._waiting:
            vars(self._results[key]).update(self._still_waiting().pop(key, {}))
        usual(key, *arguments)

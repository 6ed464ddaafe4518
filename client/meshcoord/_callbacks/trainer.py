"""The callback for Hugging Face's Trainer."""

from __future__ import annotations

import importlib
from typing import Any

from meshcoord._callbacks.steps import LoopSteps


def trainer_callback() -> Any:
    """A callback for `transformers.Trainer`: true step numbers, and a stop that loses no step.

    When the job is asked to stop, the Trainer saves a checkpoint, and `train()` raises SystemExit.
    With no agent, it does nothing.
    """
    base = importlib.import_module("transformers").TrainerCallback
    return type("MeshcoordCallback", (_Hooks, base), {})()


class _Hooks:
    def __init__(self) -> None:
        self._steps = LoopSteps()
        self._is_stopping = self._has_saved = False

    def __reduce__(self) -> tuple[object, tuple[()]]:
        return trainer_callback, ()

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._steps.begin()

    def on_step_end(self, args: object, state: Any, control: Any, **_: object) -> None:
        if self._steps.step(state.global_step):
            self._is_stopping = control.should_save = True

    def on_prediction_step(self, *_: object, **__: object) -> None:
        self._steps.evaluating()

    def on_save(self, *_: object, **__: object) -> None:
        self._has_saved = self._is_stopping

    def on_step_begin(self, *_: object, **__: object) -> None:
        """Exit only now, when every other callback has heard of the save."""
        if self._has_saved:
            # `should_training_stop` would let the script go on as if it had finished.
            raise SystemExit(0)

    on_epoch_end = on_step_begin

    def on_train_end(self, *_: object, **__: object) -> None:
        if self._is_stopping:
            raise SystemExit(0)
        self._steps.end()

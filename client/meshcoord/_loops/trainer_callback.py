"""The callback for Hugging Face's Trainer."""

from __future__ import annotations

import importlib
from typing import Any

from meshcoord._loops.steps import LoopSteps


def trainer_callback() -> Any:
    """A callback for `transformers.Trainer`: true step numbers, and a stop that loses no step.

    When the job is asked to stop, the Trainer saves a checkpoint, and `train()` raises SystemExit.
    With no agent, it does nothing.
    """
    base = importlib.import_module("transformers").TrainerCallback
    return type("MeshcoordCallback", (_Hooks, base), {})()


class _Hooks:
    def __init__(self) -> None:
        # By this name, our hooks know the callback.
        self.meshcoord = LoopSteps()
        self._saved_step: int | None = None

    def __reduce__(self) -> tuple[object, tuple[()]]:
        return trainer_callback, ()

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.meshcoord.begin()

    def on_step_end(self, args: object, state: Any, control: Any, **_: object) -> None:
        self.meshcoord.step(state.global_step)
        # An epoch's last step is saved after that epoch's evaluation.
        if self.meshcoord.is_stopping and state.epoch % 1:
            control.should_save = True

    def on_epoch_end(self, args: object, state: Any, control: Any, **_: object) -> None:
        if self.meshcoord.is_stopping and (self._saved_step != state.global_step):
            control.should_save = True

    def on_prediction_step(self, *_: object, **__: object) -> None:
        self.meshcoord.evaluating()

    def on_save(self, args: object, state: Any, *_: object, **__: object) -> None:
        self._saved_step = state.global_step

    def on_step_begin(self, args: object, state: Any, *_: object, **__: object) -> None:
        """Exit only now, when every other callback has heard of the save."""
        if self.meshcoord.is_stopping and self._saved_step == state.global_step:
            # `should_training_stop` would let the script go on as if it had finished.
            raise SystemExit(0)

    def on_train_end(self, *_: object, **__: object) -> None:
        if self.meshcoord.is_stopping:
            raise SystemExit(0)
        self.meshcoord.end()

"""The callback for Lightning's Trainer."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
from typing import Any

from meshcoord._agent_link import AgentLink
from meshcoord._callbacks.steps import LoopSteps

# The same library, under its two names.
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def lightning_callback() -> Any:
    """A callback for Lightning's Trainer: true step numbers, and a stop that loses no step.

    When the job is asked to stop, it saves the checkpoint that `ckpt_path="last"` finds, and
    `fit()` raises SystemExit. With no agent, it does nothing.
    """
    in_use = [name for name in _PACKAGES if name in sys.modules] or _PACKAGES[:1]
    bases = (importlib.import_module(name).Callback for name in in_use)
    return type("MeshcoordCallback", (_Hooks, *bases), {})()


class _Hooks:
    def __init__(self) -> None:
        self._steps = LoopSteps()
        self._counted = 0
        self._scripts_handler: Any = signal.SIG_DFL

    def __reduce__(self) -> tuple[object, tuple[()]]:
        return lightning_callback, ()

    def setup(self, *_: object, **__: object) -> None:
        self._scripts_handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL

    def on_train_start(self, trainer: Any, module: object) -> None:
        # Lightning's own handler starts a collective at any moment, and saves nothing.
        if AgentLink.find():
            with contextlib.suppress(ValueError):  # Outside the main thread, it has none.
                signal.signal(signal.SIGTERM, self._scripts_handler)
        self._counted = trainer.global_step
        self._steps.begin()

    def on_train_batch_end(self, trainer: Any, *_: object, **__: object) -> None:
        if trainer.global_step == self._counted:
            return  # Gradients are being accumulated, and no checkpoint would hold those.
        self._counted = trainer.global_step
        if self._steps.step(trainer.global_step):
            trainer.save_checkpoint(path := _last_checkpoint(trainer))
            trainer.print(f"meshcoord: stopping after step {self._counted}, saved in {path}")
            # `trainer.should_stop` would let the script go on as if it had finished.
            raise SystemExit(0)

    def on_validation_batch_end(self, *_: object, **__: object) -> None:
        self._steps.evaluating()

    def on_train_end(self, *_: object) -> None:
        self._steps.end()


def _last_checkpoint(trainer: Any) -> str:
    for callback in trainer.checkpoint_callbacks:
        if hasattr(callback, "CHECKPOINT_NAME_LAST"):
            return str(callback.format_checkpoint_name({}, callback.CHECKPOINT_NAME_LAST))
    return os.path.join(trainer.default_root_dir, "last.ckpt")

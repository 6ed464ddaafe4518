"""The callback for Lightning's Trainer."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
from functools import partial
from typing import Any

from meshcoord._agent_link import AgentLink
from meshcoord._loops.lightning_resuming import go_on_after_stop, save_last
from meshcoord._loops.overrides import Overrides
from meshcoord._loops.steps import LoopSteps
from meshcoord_hooks.features import LIBRARY_SNAPSHOTS
from meshcoord_hooks.link import SNAPSHOTS

# The same library, under its two names.
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# A key in the checkpoints that we save.
_IS_OF_STOP = "meshcoord_stop"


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
        # By this name, our hooks know the callback.
        self.meshcoord = LoopSteps()
        self._counted = 0
        self._scripts_handler: Any = signal.SIG_DFL
        self._overrides = Overrides()
        self._snapshots: Any = None
        self._is_saving = self._resumes_from_stop = False
        self._has_begun = self._is_between_steps = False

    def __reduce__(self) -> tuple[object, tuple[()]]:
        return lightning_callback, ()

    def setup(self, trainer: Any, module: object, stage: str) -> None:
        self._scripts_handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        self._resumes_from_stop = False
        if stage != "fit" or not AgentLink.find():
            return
        self._overrides.add(
            trainer.fit_loop, "on_run_start", partial(self._begin_training, trainer)
        )
        if SNAPSHOTS in os.environ:
            with LIBRARY_SNAPSHOTS:
                from meshcoord._loops.lightning import Fit

                self._snapshots = Fit(trainer, self._overrides)

    def on_save_checkpoint(self, trainer: object, module: object, checkpoint: Any) -> None:
        if self._is_saving:
            checkpoint[_IS_OF_STOP] = True

    def on_load_checkpoint(self, trainer: object, module: object, checkpoint: Any) -> None:
        self._resumes_from_stop = _IS_OF_STOP in checkpoint

    def on_train_start(self, trainer: Any, module: object) -> None:
        if not AgentLink.find():
            return
        # Lightning's own handler starts a collective at any moment, and saves nothing.
        with contextlib.suppress(ValueError):  # Outside the main thread, it has none.
            signal.signal(signal.SIGTERM, self._scripts_handler)
        self.meshcoord.begin()
        self._has_begun = True

    def on_train_batch_end(self, trainer: Any, *_: object, **__: object) -> None:
        # While gradients are being accumulated, no checkpoint would hold those.
        self._is_between_steps = trainer.global_step != self._counted
        if self._is_between_steps:
            self._counted = trainer.global_step
            self.meshcoord.step(self._counted)

    def on_validation_batch_end(self, *_: object, **__: object) -> None:
        self.meshcoord.evaluating()

    def teardown(self, *_: object, **__: object) -> None:
        self._overrides.remove()
        if self._snapshots:
            self._snapshots.close()
        self._snapshots = None

    on_exception = teardown

    # In place of Lightning's methods.

    def _begin_training(self, trainer: Any, usual: Any) -> None:
        self._has_begun = False
        usual()
        if not self._has_begun:
            return  # A tuner is trying the loop, with callbacks of its own.
        is_restored = self._snapshots and self._snapshots.begin()
        loop = trainer.fit_loop
        if self._resumes_from_stop and not is_restored and hasattr(loop, "on_iteration_done"):
            go_on_after_stop(trainer)
        self._counted, self._is_between_steps = trainer.global_step, True
        self._overrides.add(loop.epoch_loop, "advance", partial(self._begin_batch, trainer))
        self._overrides.add(loop, "on_run_end", partial(self._end_training, trainer))

    def _begin_batch(self, trainer: Any, usual: Any, *arguments: Any) -> None:
        """By now the last step has had its validation, and its epoch's end if it had one."""
        is_stopping = self.meshcoord.is_stopping
        if is_stopping:
            self._save(trainer)
        if self._snapshots and self._is_between_steps:
            self._snapshots.before_step(is_stopping)
        if is_stopping:
            # `trainer.should_stop` would let the script go on as if it had finished.
            raise SystemExit(0)
        self._is_between_steps = False
        usual(*arguments)

    def _end_training(self, trainer: Any, usual: Any) -> None:
        if self._snapshots:
            self._snapshots.end()
        usual()
        if self.meshcoord.is_stopping:
            save_last(trainer)
            raise SystemExit(0)
        self.meshcoord.end()

    def _save(self, trainer: Any) -> None:
        self._is_saving = True
        try:
            save_last(trainer)
        finally:
            self._is_saving = False

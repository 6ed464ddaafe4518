"""`--snapshots` for torchtitan. We restore after its own checkpoint has been loaded."""

from __future__ import annotations

import sys
from typing import Any

from torchdata.stateful_dataloader import StatefulDataLoader

from meshcoord._loops.attributes import Attributes
from meshcoord._loops.overrides import Overrides, Unsupported, require
from meshcoord._loops.snapshots import LoopSnapshots
from meshcoord._loops.steps import LoopSteps
from meshcoord._snapshots.values.stateful import Bookkeeping

_TESTED = "0.2"
_NEXT = "should_continue_training"
# Its checkpoints' names for what we take from the trainer itself.
_WRAPPED = "model", "optimizer", "lr_scheduler", "dataloader"


def attach(checkpointer: Any) -> None:
    """Call it as a checkpoint is about to be loaded."""
    trainer = getattr(checkpointer, "states", {}).get("train_state")
    require(sys.modules["torchtitan"], _TESTED, trainer, _NEXT, "model_parts", "step")
    if _NEXT not in vars(trainer):
        _Training(trainer, checkpointer)


class _Training:
    def __init__(self, trainer: Any, checkpointer: Any) -> None:
        self._trainer, self._checkpointer = trainer, checkpointer
        self._snapshots, self._steps, self._overrides = LoopSnapshots(), LoopSteps(), Overrides()
        self._has_begun = False
        # It is asked before each step, and so after the save and the validation of the last.
        self._overrides.add(trainer, _NEXT, self._should_continue)

    def _should_continue(self, usual: Any) -> bool:
        if self._has_begun:
            self._steps.step(self._trainer.step)
        else:
            self._begin(is_finished=not usual())
        step, is_stopping = self._trainer.step, self._steps.is_stopping
        if not usual():
            self._snapshots.end(step)
            self._snapshots.close()
            self._steps.end()
            self._overrides.remove()
            return False
        self._snapshots.before_step(step, is_stopping)
        if is_stopping:
            self._save(step)
            raise SystemExit  # With the code 0, its `@record` would let train() return.
        return True

    def _begin(self, is_finished: bool) -> None:
        self._has_begun, trainer = True, self._trainer
        self._steps.begin()
        with self._snapshots.guard():
            self._gather()
            config = trainer.job_config
            model, optimizers = trainer.model_parts[0], trainer.optimizers
            self._snapshots.identify(
                config.training.steps, config.job.dump_folder, model, optimizers
            )
        self._snapshots.begin(trainer.step, is_finished)

    def _gather(self) -> None:
        trainer, states = self._trainer, self._checkpointer.states
        if getattr(self._checkpointer, "ft_manager", None):
            raise Unsupported("torchft keeps this job's state")
        objects = {name: each for name, each in states.items() if name not in _WRAPPED}
        for name, parts in (
            ("model", trainer.model_parts),
            ("optimizer", trainer.optimizers),
            ("scheduler", trainer.lr_schedulers),
        ):
            objects |= {f"{name} {number}": each for number, each in enumerate(parts)}
        loader = trainer.dataloader
        is_pickled = type(loader).state_dict.__qualname__ == "ParallelAwareDataloader.state_dict"
        objects["loader"] = _Unpickled(loader) if is_pickled else loader
        attributes = Attributes([*objects.values(), *states.values()])
        attributes.watch({"Trainer": trainer}, ignored=["checkpointer"])
        objects["train_state"] = Bookkeeping(trainer.state_dict, trainer.load_state_dict)
        self._snapshots.objects |= objects | attributes.objects | {"attributes": attributes.books}

    def _save(self, step: int) -> None:
        checkpointer = self._checkpointer
        if checkpointer.enable:
            if not checkpointer._should_save(step):
                checkpointer.interval = step
                checkpointer.save(step)
            checkpointer._async_wait()


class _Unpickled:
    """Its loader's own state dict is a pickle, and we unpickle nothing from the network."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Any:
        return iter(self.loader)

    def state_dict(self) -> Any:
        return StatefulDataLoader.state_dict(self.loader)

    def load_state_dict(self, state: Any) -> None:
        StatefulDataLoader.load_state_dict(self.loader, state)

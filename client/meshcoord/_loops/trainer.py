"""`--snapshots` for Hugging Face's Trainer and its subclasses. This uses its private API.

Trainer sets itself up as usual, also from the script's checkpoint. Then we restore over that, and
run the remaining epochs through its own method. A snapshot is taken before a step's first fetch,
so after the evaluation and the save of the step before.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Any

from meshcoord._loops import epochs
from meshcoord._loops.attributes import Attributes
from meshcoord._loops.loader import LoaderPlace, OtherLoaders
from meshcoord._loops.overrides import Overrides, Unsupported, overridden, require
from meshcoord._loops.snapshots import LoopSnapshots, Start, as_if_in_ddp
from meshcoord._loops.trainer_callback import trainer_callback
from meshcoord._snapshots.values.stateful import Bookkeeping

_TESTED = "5.3 to 5.27"
# In place of a checkpoint's path.
_SNAPSHOT = object()
_METHODS = "_run_epoch", "_finalize_training", "_evaluate", "_load_rng_state", "get_batch_samples"
_LOADING = "_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_rng_state"
# Of its TrainerState. The rest follows from the arguments and the number of ranks.
_FIELDS = """epoch global_step num_input_tokens_seen total_flos best_metric best_global_step
    best_model_checkpoint""".split()  # noqa: SIM905
# A checkpoint sets these too.
_COUNTERS = """_initial_global_step _initial_num_input_tokens_seen _globalstep_last_logged
    _total_loss_scalar""".split()  # noqa: SIM905
_TRAINERS_OWN = """state control callback_handler train_dataset eval_dataset data_collator
    gather_function push_in_progress _eval_dataloaders _signature_columns
    model_preparation_time""".split()  # noqa: SIM905


def attach(trainer: Any) -> Callable[[object], None]:
    """Returns what to call after `train()`."""
    return _Training(trainer).close


class _Training:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._handler = trainer, trainer.callback_handler
        self._library = sys.modules["transformers"]
        self._snapshots, self._overrides = LoopSnapshots(), Overrides()
        callbacks = self._handler.callbacks
        self._added = (
            [] if any(hasattr(c, "meshcoord") for c in callbacks) else [trainer_callback()]
        )
        callbacks += self._added
        self._callback = next(each for each in callbacks if hasattr(each, "meshcoord"))
        self._start = Start.AS_THE_LIBRARY_WOULD
        self._loader: Any = None
        self._loader_place: LoaderPlace | None = None
        # In this epoch: the steps so far, and the batches that Trainer's own resume has left out.
        self._epoch = self._steps = self._skipped = 0
        self._began: dict[str, Any] = {}
        self._restored: dict[str, Any] = {}
        self._is_epoch_begun = False
        self._ignores_skip = trainer.args.ignore_data_skip
        self._overrides.add(self._handler, "on_train_begin", self._on_train_begin)

    def close(self, _: object) -> None:
        self._overrides.remove()
        self._watch(None)
        self._snapshots.close()
        self._handler.callbacks[:] = [c for c in self._handler.callbacks if c not in self._added]

    def _on_train_begin(self, usual: Any, *arguments: Any, **options: Any) -> Any:
        trainer, snapshots = self._trainer, self._snapshots
        trainer.control = usual(*arguments, **options)
        if not snapshots.is_on:
            return trainer.control
        with snapshots.guard():
            self._check()
            self._watch(self._handler.train_dataloader)
            self._gather()
            args, data = trainer.args, trainer.train_dataset
            numbers = [args.max_steps, args.num_train_epochs, args.per_device_train_batch_size]
            numbers.append(len(data) if hasattr(data, "__len__") else None)
            names = [args.output_dir, args.seed]
            snapshots.identify(numbers, names, trainer.model, [trainer.optimizer])
        step = trainer.state.global_step
        self._start = snapshots.begin(step, is_finished=step >= trainer.state.max_steps)
        if not snapshots.is_on:
            self._watch(None)
            return trainer.control
        add = self._overrides.add
        add(self._handler, "on_epoch_begin", self._on_epoch_begin)
        add(sys.modules["transformers.trainer"], "skip_first_batches", self._skip_first_batches)
        for name in _METHODS:
            add(trainer, name, getattr(self, f"_{name.lstrip('_')}"))
        if self._start is Start.FROM_SNAPSHOT:
            self._begin_epoch_again()
        elif self._start is Start.AT_THE_END and self._restored["layout"] == snapshots.layout:
            self._read_from(self._loader)  # A later call may draw from the same generators.
        return trainer.control

    def _check(self) -> None:
        trainer, args = self._trainer, self._trainer.args
        require(self._library, _TESTED, trainer, *_METHODS)
        own = overridden(
            trainer, self._library.Trainer, "_inner_training_loop", "get_resumed_dataloader"
        )
        reasons = {
            f"the script has its own {own and own[0]}": own,
            "Trainer uses DeepSpeed": trainer.is_deepspeed_enabled,
            "Trainer runs on XLA": args.device.type == "xla",
            "Trainer searches for hyperparameters": trainer.state.is_hyper_param_search,
            "auto_find_batch_size is set": args.auto_find_batch_size,
        }
        if why := next((why for why, holds in reasons.items() if holds), ""):
            raise Unsupported(why)

    def _gather(self) -> None:
        trainer, optimizer = self._trainer, self._trainer.optimizer
        while type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = optimizer.optimizer
        objects = {"model": as_if_in_ddp(trainer.model_wrapped), "optimizer": optimizer}
        objects |= {"scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        objects = {name: each for name, each in objects.items() if each is not None}
        attributes = Attributes([*objects.values(), trainer.optimizer])
        attributes.watch({"Trainer": trainer}, [*_TRAINERS_OWN, *_METHODS])
        attributes.watch(self._callbacks())
        self._snapshots.objects |= objects | attributes.objects
        self._snapshots.objects["attributes"] = attributes.books
        self._snapshots.objects["place"] = Bookkeeping(self._state, self._load)
        self._optimizers = trainer.optimizer, trainer.lr_scheduler

    def _callbacks(self) -> dict[str, Any]:
        """Without those that only report, which are all of the library's but its early stopping."""
        library, found = self._library, dict[str, Any]()
        plain = (library.TrainerCallback, library.EarlyStoppingCallback)
        for each in self._handler.callbacks:
            bases = (b for b in type(each).__mro__ if b.__module__.startswith("transformers."))
            reports = any(issubclass(base, plain[0]) and base not in plain for base in bases)
            if not reports and each is not self._callback:
                name = type(each).__name__
                found[name if name not in found else f"{name} {len(found)}"] = each
        return found

    def _state(self) -> dict[str, Any]:
        trainer = self._trainer
        if (trainer.optimizer, trainer.lr_scheduler) != self._optimizers:
            raise Unsupported("training has replaced the optimizer or its scheduler")
        return {
            "layout": self._snapshots.layout,
            "fields": {name: getattr(trainer.state, name) for name in _FIELDS},
            "counters": {name: vars(trainer)[name] for name in _COUNTERS if name in vars(trainer)},
            # As text, since it grows to many thousands of values.
            "log_history": json.dumps(trainer.state.log_history, default=float).encode(),
            "position": (self._epoch, self._steps, self._skipped),
            "began": self._began,
            "loader": self._loader_place and self._loader_place.state(self._batches_used()),
            "other loaders": OtherLoaders.count(),
        }

    def _load(self, state: dict[str, Any]) -> None:
        vars(self._trainer.state).update(state["fields"])
        vars(self._trainer).update(state["counters"])
        self._trainer.state.log_history[:] = json.loads(state["log_history"])
        self._restored, self._began = state, state["began"]
        OtherLoaders.expect(state["other loaders"])

    def _begin_epoch_again(self) -> None:
        trainer, library = self._trainer, self._library
        callbacks = self._callbacks().values()
        self._snapshots.tell_of_unused(overridden(trainer, library.Trainer, *_LOADING))
        state = trainer.state
        now = state.epoch, state.global_step
        state.epoch, state.global_step = self._began["counters"]
        with epochs.drawing_from(self._began["generators"]):
            trainer.control = self._handler.on_epoch_begin(trainer.args, state, trainer.control)
        state.epoch, state.global_step = now
        if any(overridden(each, library.TrainerCallback, "on_epoch_begin") for each in callbacks):
            self._snapshots.restore_again()
        self._is_epoch_begun = True

    # In place of the library's methods.

    def _on_epoch_begin(
        self, usual: Any, args: Any, state: Any, control: Any, **options: Any
    ) -> Any:
        if self._is_epoch_begun or self._start is Start.AT_THE_END:
            return control
        if self._start is Start.AS_THE_LIBRARY_WOULD:
            counters = state.epoch, state.global_step
            self._began = {"counters": counters, "generators": epochs.generator_states()}
        return usual(args, state, control, **options)

    def _evaluate(self, usual: Any, *arguments: Any, **options: Any) -> Any:
        """The one for `eval_on_start` has been made before."""
        return usual(*arguments, **options) if self._start is Start.AS_THE_LIBRARY_WOULD else {}

    def _load_rng_state(self, usual: Any, checkpoint: Any) -> None:
        if checkpoint is not _SNAPSHOT:
            usual(checkpoint)

    def _run_epoch(self, usual: Any, **options: Any) -> None:
        trainer, start = self._trainer, self._start
        self._start, self._is_epoch_begun = Start.AS_THE_LIBRARY_WOULD, False
        if start is Start.AS_THE_LIBRARY_WOULD:
            self._run(usual, options)
            return
        if start is Start.FROM_SNAPSHOT:
            self._run(usual, options | self._resumed(options["num_update_steps_per_epoch"]))
            # Trainer's own count of epochs began at that of its checkpoint.
            for epoch in range(self._epoch + 1, trainer.state.num_train_epochs):
                if trainer.control.should_training_stop:
                    break
                trainer.control = self._handler.on_epoch_begin(
                    trainer.args, trainer.state, trainer.control
                )
                self._run(usual, options | {"epoch": epoch, "resume_from_checkpoint": None})
        trainer.control.should_training_stop = True

    def _resumed(self, steps_per_epoch: int) -> dict[str, Any]:
        epoch, steps, _ = self._restored["position"]
        if self._restored["layout"] != self._snapshots.layout:
            epoch, steps = divmod(self._trainer.state.global_step, steps_per_epoch)
            self._restored["loader"] = None
            self._snapshots.tell(
                f"the number of ranks has changed, so Trainer goes on from step {steps} of epoch "
                f"{epoch}, as it would from a checkpoint. Samples may be repeated or left out."
            )
        batches = steps * self._trainer.args.gradient_accumulation_steps
        return {
            "epoch": epoch,
            "epochs_trained": epoch,
            "steps_trained_in_current_epoch": batches,
            "resume_from_checkpoint": _SNAPSHOT,
        }

    def _run(self, usual: Any, options: dict[str, Any]) -> None:
        args = self._trainer.args
        self._epoch, self._steps, self._skipped = options["epoch"], 0, 0
        self._read_from(options["train_dataloader"])
        if self._restored.get("loader"):
            args.ignore_data_skip = False  # Until the first fetch.
        usual(**options)

    def _skip_first_batches(self, usual: Any, loader: Any, batches: int) -> Any:
        self._steps = batches // self._trainer.args.gradient_accumulation_steps
        if self._restored.get("loader"):
            batches = self._restored["position"][2]
        # The loader that it makes for a stream reads what it skips.
        self._skipped = 0 if not self._loader_place or self._loader_place.is_stream else batches
        self._read_from(usual(loader, batches) if batches else loader)
        return self._loader

    def _get_batch_samples(self, usual: Any, iterator: Any, *arguments: Any, **options: Any) -> Any:
        if self._restored.get("loader") and self._loader_place:
            self._trainer.args.ignore_data_skip = self._ignores_skip
            if self._is_dispatcher and self._steps:
                next(iterator)
        self._restored = {}
        done = self._trainer.state.global_step
        self._snapshots.before_step(done, self._callback.meshcoord.is_stopping)
        self._steps += 1
        return usual(iterator, *arguments, **options)

    def _finalize_training(self, usual: Any, *arguments: Any, **options: Any) -> Any:
        self._start, self._steps = Start.AS_THE_LIBRARY_WOULD, 0
        self._snapshots.end(self._trainer.state.global_step)
        return usual(*arguments, **options)

    # Accelerate's loaders.

    def _read_from(self, loader: Any) -> None:
        self._watch(loader)
        if self._restored.get("loader") and self._loader_place:
            self._loader_place.resume(self._restored["loader"])

    def _watch(self, loader: Any) -> None:
        if loader is self._loader:
            return
        if self._loader_place:
            self._loader_place.close()
        self._loader, self._loader_place = loader, None
        if loader is not None and self._snapshots.is_on:
            base = getattr(loader, "base_dataloader", loader)
            # A dispatcher pads the last batch from its first, and so must see that again.
            ahead = self._batches_per_fetch()
            self._loader_place = LoaderPlace(base, ahead, first=ahead if self._is_dispatcher else 0)

    @property
    def _is_dispatcher(self) -> bool:
        """Whether the first rank fetches for all."""
        return type(self._loader).__name__ == "DataLoaderDispatcher"

    def _batches_per_fetch(self) -> int:
        is_whole = self._is_dispatcher and not (
            self._loader.split_batches or self._loader.submesh_tp
        )
        return self._snapshots.world_size if is_whole else 1

    def _batches_used(self) -> int | None:
        assert self._loader_place
        # Accelerate's loaders make their iterator at their first fetch.
        if not self._steps and hasattr(self._loader, "base_dataloader"):
            return None
        fetches = self._steps * self._trainer.args.gradient_accumulation_steps - self._skipped
        return min(fetches * self._batches_per_fetch(), self._loader_place.count)

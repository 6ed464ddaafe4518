"""`--snapshots` for Lightning, which our callback drives. This uses Lightning's private API.

Lightning sets itself up as usual, also from the script's checkpoint. Before its first epoch, we
restore over that, and have its loops go on from their counters. They never take themselves to be
restarting, since that path skips and repeats things.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from meshcoord._loops import epochs
from meshcoord._loops.attributes import Attributes
from meshcoord._loops.lightning_callback import lightning_callback
from meshcoord._loops.lightning_metrics import LoggedMetrics
from meshcoord._loops.lightning_resuming import forget_restart, go_on_in_epoch
from meshcoord._loops.loader import LoaderPlace, OtherLoaders, watch_loaders
from meshcoord._loops.overrides import Overrides, Unsupported, overridden, require
from meshcoord._loops.snapshots import LoopSnapshots, Start, as_if_in_ddp
from meshcoord._snapshots.values import generators, plain
from meshcoord._snapshots.values.stateful import Bookkeeping
from meshcoord._snapshots.values.walking import has_state_dict

_TESTED = "2.5 and 2.6"
_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
# They only report, or hold clocks that mean nothing on another host. Their state dicts are kept.
_REPORTERS = {
    "DeviceStatsMonitor",
    "LearningRateMonitor",
    "ModelSummary",
    "ProgressBar",
    "ThroughputMonitor",
    "Timer",
}
_LIGHTNINGS_OWN = "forward", "_current_fx_name", "_metric_attributes", "_last_time_checked"


def attach(trainer: Any) -> Callable[[object], None] | None:
    """Returns what to call after `fit()`."""
    if any(hasattr(each, "meshcoord") for each in trainer.callbacks):
        return None
    trainer.callbacks.append(ours := lightning_callback())
    return lambda _: trainer.callbacks.remove(ours) if ours in trainer.callbacks else None


class Fit:
    def __init__(self, trainer: Any, overrides: Overrides) -> None:
        self._trainer, self._loop, self._overrides = trainer, trainer.fit_loop, overrides
        name = type(self._loop).__module__.rsplit(".", 2)[0]
        self._library, self._snapshots = sys.modules[name], LoopSnapshots()
        self._places: list[LoaderPlace] = []
        self._stateful: list[Any] = []
        self._restored: dict[str, Any] = {}
        self._began: dict[str, Any] = {}
        self._files: dict[str, list[str]] = {}
        self._saves: list[int] = []
        self._repeating: list[Any] = []
        self._has_begun = self._is_epoch_begun = False
        with self._snapshots.guard():
            names = "on_iteration_done", "_load_combined_loader_states"
            require(self._library, _TESTED, self._loop, *names)
            watch_loaders()
            named = (str(getattr(each, "dirpath", "")) for each in trainer.checkpoint_callbacks)
            folders = [re.sub(r"version_\d+", "", each) for each in named]
            overrides.add(self._loop, "run", partial(self._run, folders))
            # It is called just before the first iterator of a new loader is made.
            overrides.add(self._loop, "_load_combined_loader_states", self._on_new_loaders)

    def begin(self, is_finished: bool = False) -> bool:
        """Call it once every `on_train_start` has been. Returns whether a snapshot is restored."""
        trainer, snapshots, self._has_begun = self._trainer, self._snapshots, True
        with snapshots.guard():
            self._gather()
        start = snapshots.begin(trainer.global_step, is_finished)
        if not snapshots.is_on:
            self._close_loaders()
            return False
        if start is Start.FROM_SNAPSHOT:
            self._go_on()
        elif start is Start.AT_THE_END and self._is_same_layout:
            self._find_place()  # A later call may draw from the same generators.
        self._overrides.add(self._loop, "on_advance_start", self._begin_epoch)
        return start is not Start.AS_THE_LIBRARY_WOULD

    def before_step(self, is_stopping: bool) -> None:
        self._snapshots.before_step(self._trainer.global_step, is_stopping)

    def end(self) -> None:
        self._snapshots.end(self._trainer.global_step)

    def close(self) -> None:
        self._close_loaders()
        self._snapshots.close()

    def _run(self, folders: list[Any], usual: Callable[[], None]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        if not any(hasattr(each, "meshcoord") for each in trainer.callbacks):
            usual()  # A tuner is trying the loop, with callbacks of its own.
            return
        with self._snapshots.guard():
            given = module.hparams_initial.values()
            numbers = [trainer.max_steps, trainer.max_epochs]
            numbers += [each for each in given if type(each) is float]
            names = [trainer.default_root_dir, folders, *filter(plain.is_scalar, given)]
            self._snapshots.identify(numbers, names, module, trainer.optimizers)
        usual()
        if trainer.global_step and not self._has_begun:
            # Its checkpoint has left it nothing to do, but lacks some of what it had at its end.
            self.begin(is_finished=True)
            self.end()

    def _gather(self) -> None:
        trainer, module, objects = (
            self._trainer,
            self._trainer.lightning_module,
            self._snapshots.objects,
        )
        if not _STRATEGIES & _class_names(trainer.strategy):
            raise Unsupported(f"it doesn't know Lightning's {type(trainer.strategy).__name__}")
        if type(self._loop._data_fetcher).__name__ != "_PrefetchDataFetcher":
            raise Unsupported("training_step() takes a dataloader_iter")
        self._optimizers = self._live_optimizers()
        kept = {"model": as_if_in_ddp(trainer.strategy.model), **self._optimizers}
        callbacks = {c.state_key: c for c in trainer.callbacks if not hasattr(c, "meshcoord")}
        self._callbacks = {n: c for n, c in callbacks.items() if not _REPORTERS & _class_names(c)}
        attributes = Attributes(kept.values())
        roots = {type(module).__name__: module}
        roots |= {f"{type(c).__name__} {n}": c for n, c in enumerate(self._callbacks.values())}
        attributes.watch(roots, _LIGHTNINGS_OWN)
        if trainer.datamodule is not None:
            attributes.watch_settings("datamodule", trainer.datamodule)
            attributes.watch({"datamodule.hparams": trainer.datamodule.hparams})
        others = {"precision": trainer.precision_plugin, "datamodule": trainer.datamodule}
        objects |= kept | attributes.objects
        objects["place"] = Bookkeeping(self._state, self._load)
        for name, each in (callbacks | others).items():
            if each is not None:
                objects[name] = Bookkeeping(each.state_dict, partial(_load_if_any, each))
        metrics = LoggedMetrics(trainer, self._overrides)
        objects["metrics"] = Bookkeeping(metrics.state_dict, metrics.load_state_dict)
        objects["attributes"] = attributes.books

    def _live_optimizers(self) -> dict[str, Any]:
        trainer = self._trainer
        schedulers = enumerate(config.scheduler for config in trainer.lr_scheduler_configs)
        named = {f"optimizer {n}": each for n, each in enumerate(trainer.optimizers)}
        return named | {f"scheduler {n}": each for n, each in schedulers}

    def _state(self) -> dict[str, Any]:
        trainer, loop = self._trainer, self._loop
        if self._live_optimizers() != self._optimizers:
            raise Unsupported("training has replaced an optimizer or a scheduler")
        ahead = len(loop._data_fetcher.batches)
        progress = {key: its for key, its in loop.state_dict().items() if key != "state_dict"}
        validation = loop.epoch_loop.val_loop
        return {
            "layout": (self._snapshots.layout, trainer.num_training_batches),
            "progress": progress,
            "loaded at": loop._last_train_dl_reload_epoch,
            "validated": (validation._has_run, dict(validation._seen_batches_per_dataloader)),
            "should_stop": trainer.should_stop,
            "began": self._began,
            "loaders": [place.state(max(place.count - ahead, 0)) for place in self._places],
            "other loaders": 0
            if trainer.reload_dataloaders_every_n_epochs
            else OtherLoaders.count(),
            "checkpoints": self._checkpoint_folders(),
            "gradients": self._gradients(),
        }

    def _load(self, state: dict[str, Any]) -> None:
        trainer, loop, validation = self._trainer, self._loop, self._loop.epoch_loop.val_loop
        self._restored, self._began = state, state["began"]
        loop.load_state_dict(state["progress"])
        forget_restart(trainer)
        validation._has_run, seen = state["validated"]
        validation._seen_batches_per_dataloader.update(seen)
        trainer.should_stop = state["should_stop"]
        OtherLoaders.expect(state["other loaders"])
        for callback, (folder, files) in zip(self._savers(), state["checkpoints"], strict=False):
            callback.dirpath = folder  # The default is a new one at each start.
            if os.path.isdir(folder or "") and callback not in self._repeating:
                self._repeating.append(callback)
                later = set(os.listdir(folder)) - set(files)
                self._overrides.add(callback, "file_exists", partial(_exists_unless, later))
        parameters = dict(trainer.lightning_module.named_parameters())
        for name, saved in state["gradients"].items() if self._is_same_layout else ():
            parameters[name].grad = torch.zeros_like(parameters[name])
            _local(parameters[name].grad).copy_(saved)

    @property
    def _is_same_layout(self) -> bool:
        return bool(self._restored["layout"][0] == self._snapshots.layout)

    def _gradients(self) -> dict[str, Any]:
        """A script that steps its optimizers itself may be accumulating for one of them."""
        module = self._trainer.lightning_module
        named = () if module.automatic_optimization else module.named_parameters()
        return {name: _local(each.grad) for name, each in named if each.grad is not None}

    def _savers(self) -> list[Any]:
        return [c for c in self._trainer.checkpoint_callbacks if hasattr(c, "file_exists")]

    def _checkpoint_folders(self) -> list[tuple[str, list[str]]]:
        """A save that is repeated must get the name that it had, and not a `-v1` beside that."""
        saves = [callback._last_global_step_saved for callback in self._savers()]
        if saves != self._saves:
            self._saves, folders = saves, (callback.dirpath for callback in self._savers())
            self._files = {f: os.listdir(f) for f in folders if os.path.isdir(f or "")}
        return [(c.dirpath, self._files.get(c.dirpath, [])) for c in self._savers()]

    def _go_on(self) -> None:
        # The first epoch's iterator is made before that epoch's hooks, and later ones after theirs.
        is_first = not self._trainer.current_epoch and self._is_same_layout and not self._stateful
        if is_first:
            self._find_place()
            iter(self._loop._data_fetcher)
        self._begin_epoch_again()
        if is_first:
            for place, state in zip(self._places, self._restored["loaders"], strict=False):
                place.set_held_generators(state)
        else:
            self._find_place()
        go_on_in_epoch(self._trainer, new_iterator=not is_first)
        self._is_epoch_begun = True

    def _begin_epoch_again(self) -> None:
        trainer, loop, library = self._trainer, self._loop, self._library
        module, restored, loaders = trainer.lightning_module, self._restored, loop._combined_loader
        hooks = [(module, library.LightningModule)]
        hooks += [(each, library.Callback) for each in self._callbacks.values()]
        loading = (each for each in hooks if not _is_lightnings(each[0].on_load_checkpoint))
        self._snapshots.tell_of_unused(
            [name for each in loading for name in overridden(*each, "on_load_checkpoint")]
        )
        is_reloaded = restored["loaded at"] != loop._last_train_dl_reload_epoch
        loop._last_train_dl_reload_epoch = float("-inf") if is_reloaded else restored["loaded at"]
        with epochs.drawing_from(self._began):
            loop.on_advance_start()
        loop._last_train_dl_reload_epoch = restored["loaded at"]
        has_hooks = any(overridden(*each, "on_train_epoch_start") for each in hooks)
        if has_hooks or (self._stateful and loop._combined_loader is not loaders):
            self._snapshots.restore_again()
        else:
            self._load(restored)

    def _find_place(self) -> None:
        trainer, progress = self._trainer, self._loop.epoch_loop.batch_progress.current
        if self._is_same_layout:
            for place, state in zip(self._places, self._restored["loaders"], strict=False):
                place.resume(state)
            if self._stateful and self._loop._data_fetcher.length is None:
                self._snapshots.tell(
                    "the loader has no length, so Lightning had fetched one batch ahead. That "
                    "batch is left out, as it is after a checkpoint."
                )
            return
        before, now = self._restored["layout"][1], trainer.num_training_batches
        batches = 0 if float("inf") in (before, now) else progress.ready * now // before
        batches -= batches % trainer.accumulate_grad_batches
        progress.ready = progress.started = progress.processed = progress.completed = batches
        for place in self._places:
            place.skip(batches)
        self._snapshots.tell(
            f"the number of ranks has changed, so Lightning goes on from batch {batches} of epoch "
            f"{trainer.current_epoch}. A stream begins again."
        )

    def _begin_epoch(self, usual: Callable[[], None]) -> None:
        if not self._is_epoch_begun:
            self._began = epochs.generator_states()
            usual()
        self._is_epoch_begun = False

    def _on_new_loaders(self, usual: Callable[[], None]) -> None:
        usual()
        self._close_loaders()
        loaders = self._loop._combined_loader.flattened if self._snapshots.is_on else []
        self._stateful = list(filter(has_state_dict, loaders))
        self._snapshots.objects |= {f"loader {n}": each for n, each in enumerate(self._stateful)}
        with self._snapshots.guard(), generators.undisturbed():
            self._places = [LoaderPlace(each) for each in loaders if not has_state_dict(each)]

    def _close_loaders(self) -> None:
        while self._places:
            self._places.pop().close()


def _class_names(value: Any) -> set[str]:
    return {base.__name__ for base in type(value).__mro__}


def _is_lightnings(method: Any) -> bool:
    return bool(method.__module__.startswith(("lightning.", "pytorch_lightning.")))


def _load_if_any(owner: Any, state: Any) -> None:
    if state:
        owner.load_state_dict(state)


def _local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _exists_unless(later: set[str], usual: Any, path: str, trainer: Any) -> bool:
    """`later` are the files that were saved after the snapshot. Each may be replaced once."""
    exists, name = usual(path, trainer), os.path.basename(path)
    is_repeated = trainer.strategy.broadcast(name in later)
    later.discard(name)
    return bool(exists and not is_repeated)

"""Saving Lightning's loop between two steps, and going on from there. This uses its private API."""

from __future__ import annotations

import os
from itertools import count
from typing import Any

from meshcoord._loops.overrides import Overrides


def save_last(trainer: Any) -> None:
    """Save the checkpoint that `ckpt_path="last"` finds."""
    callbacks = [c for c in trainer.checkpoint_callbacks if hasattr(c, "CHECKPOINT_NAME_LAST")]
    callback = next((c for c in callbacks if c.save_last), next(iter(callbacks), None))
    path = _last_path(trainer, callback)
    if callback:
        # It goes on with that name after a resume, and would otherwise begin a `last-v1.ckpt`.
        callback.last_model_path = path
    if trainer.strategy.broadcast(os.path.islink(path)):
        # Writing through the link would replace the checkpoint that it points to.
        beside = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.new")
        trainer.save_checkpoint(beside)
        if trainer.is_global_zero:
            if os.path.isdir(beside):
                os.remove(path)
            os.replace(beside, path)
        trainer.strategy.barrier()
    else:
        trainer.save_checkpoint(path)
        if trainer.is_global_zero and os.path.isdir(path):
            os.utime(path)  # "last" goes by this time, which writing into the folder leaves alone.
    trainer.print(f"meshcoord: stopping after step {trainer.global_step}, saved in {path}")


def _last_path(trainer: Any, callback: Any) -> str:
    """The callback's own choice. A file that this run hasn't saved is another run's."""
    if not callback:
        names = (f"last-v{version}.ckpt" if version else "last.ckpt" for version in count())
        paths = (os.path.join(trainer.default_root_dir, name) for name in names)
        free = next(
            path for path in paths if _is_resumed(trainer, path) or not os.path.lexists(path)
        )
        return str(trainer.strategy.broadcast(free))
    if callback.last_model_path:
        return str(callback.last_model_path)
    name = callback.CHECKPOINT_NAME_LAST
    path = callback.format_checkpoint_name({}, name)
    for version in count(callback.STARTING_VERSION):
        keeps_files = getattr(callback, "_enable_version_counter", True)
        is_anothers = keeps_files and not _is_resumed(trainer, path)
        is_best = path in (callback.best_model_path, *callback.best_k_models)
        if not (is_best or (is_anothers and callback.file_exists(path, trainer))):
            break
        path = callback.format_checkpoint_name({}, name, ver=version)
    return str(path)


def _is_resumed(trainer: Any, path: str) -> bool:
    return bool(trainer.ckpt_path and os.path.abspath(trainer.ckpt_path) == os.path.abspath(path))


def forget_restart(trainer: Any) -> None:
    """A loop that takes itself to be restarting skips a plateau's scheduler, or repeats a batch."""
    loop = trainer.fit_loop
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.on_iteration_done()


def go_on_in_epoch(trainer: Any, new_iterator: bool) -> None:
    """Have the epoch's loop go on from its counters, as if it had never been left."""
    loop, once = trainer.fit_loop.epoch_loop, Overrides()

    def start(usual: Any, fetcher: Any) -> None:
        once.remove()
        if new_iterator:
            iter(fetcher)
        loop.restarting = True  # Or it would make another, in any epoch but the first.
        usual(fetcher)
        forget_restart(trainer)

    once.add(loop, "reset", lambda usual: None)
    once.add(loop, "on_run_start", start)


def go_on_after_stop(trainer: Any) -> None:
    """After loading a checkpoint that we saved. Lightning would give the epoch's first samples."""
    from meshcoord._loops.loader import skip_batches

    loop = trainer.fit_loop
    loaders = loop._combined_loader.flattened
    is_plain = not any(hasattr(each, "state_dict") for each in loaders)
    if (
        is_plain
        and len(loaders) == 1
        and loop.epoch_loop.batch_idx + 1 < trainer.num_training_batches
    ):
        skip_batches(loaders[0], loop.epoch_loop.batch_idx + 1)
    go_on_in_epoch(trainer, new_iterator=is_plain)

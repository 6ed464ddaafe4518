"""Keeps Hugging Face's Trainer from resuming from a checkpoint that a failure has cut short.

Trainer writes into `checkpoint-N` in place, and resumes from the highest N. With our callback or
--snapshots, such a folder is moved aside. Otherwise the error that it causes names it.
"""

from __future__ import annotations

import os
import sys

from meshcoord_hooks.features import TRAINER_CHECKPOINTS
from meshcoord_hooks.hints import Any
from meshcoord_hooks.link import SNAPSHOTS

_PREFIX, _ASIDE = "checkpoint-", "incomplete-"
# Trainer writes it last.
_STATE = "trainer_state.json"


def wrap(module: Any) -> None:
    usual = module.Trainer.train

    def train(self: Any, resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        resumed, note = resume_from_checkpoint, ""
        with TRAINER_CHECKPOINTS:
            resumed, note = _check(self, resumed) if resumed else (resumed, "")
        try:
            return usual(self, resumed, *others, **options)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            if note and isinstance(error, Exception):
                vars(error).setdefault("__notes__", []).append(note)
            raise

    TRAINER_CHECKPOINTS.replace(module.Trainer, "train", train)


def _check(trainer: Any, asked: Any) -> tuple[Any, str]:
    """What to resume from, and what to say if that fails. Every rank comes to the same answer."""
    folder = os.path.realpath(trainer.args.output_dir)
    names = os.listdir(folder) if os.path.isdir(folder) else []
    steps = sorted({step for step in map(_step_of, names) if step is not None}, reverse=True)
    if asked is not True:
        parent, name = os.path.split(os.path.realpath(asked))
        if parent != folder or not name.startswith(_PREFIX) or _step_of(name) not in steps:
            return asked, ""
        steps = steps[steps.index(_step_of(name) or 0) :]
    paths = [os.path.join(trainer.args.output_dir, f"{_PREFIX}{step}") for step in steps]
    if not paths or not (damaged := _damaged_files(paths[0])):
        return asked, ""
    callbacks = trainer.callback_handler.callbacks
    if SNAPSHOTS in os.environ or any(hasattr(each, "meshcoord") for each in callbacks):
        return next(filter(_is_whole_or_set_aside, paths), None), ""
    return asked, (
        f"{paths[0]} is half-written: {damaged[0]} is missing or cut short. Move that folder away. "
        "With --snapshots or meshcoord.trainer_callback(), meshrun does so."
    )


def _step_of(name: str) -> int | None:
    """One that is set aside counts too, since another rank may just have moved it."""
    _, prefix, step = name.rpartition(_PREFIX)
    return int(step) if prefix and step.isdecimal() and name.startswith((_PREFIX, _ASIDE)) else None


def _is_whole_or_set_aside(path: str) -> bool:
    """Whether it is whole. If not, it is moved."""
    damaged = _damaged_files(path)
    if not all(name.startswith("rng_state") for name in damaged):
        _set_aside(path, f"{damaged[0]} is missing or cut short")
        return False
    # The first rank doesn't wait for these before it deletes the older checkpoints.
    for name in damaged:
        _set_aside(os.path.join(path, name), "that rank's random numbers will differ")
    return True


def _set_aside(path: str, why: str) -> None:
    folder, name = os.path.split(path)
    aside = os.path.join(folder, f"{_ASIDE}{os.urandom(3).hex()}-{name}")
    try:
        os.rename(path, aside)
    except FileNotFoundError:
        return
    line = f"meshcoord: warning: {path} is half-written, and has been moved to {aside}: {why}"
    print(line, file=sys.stderr, flush=True)


def _damaged_files(folder: str) -> list[str]:
    try:
        names = [_STATE, *sorted(set(os.listdir(folder)) - {_STATE})]
        return [name for name in names if _is_cut_short(os.path.join(folder, name))]
    except FileNotFoundError:
        return [_STATE]


def _is_cut_short(path: str) -> bool:
    import json
    import zipfile

    if os.path.isdir(path) or not path.endswith((_STATE, ".safetensors", ".bin", ".pt", ".pth")):
        return False
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        try:
            if path.endswith(_STATE):
                return not json.load(file)
            if path.endswith(".safetensors"):
                header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), size)))
                ends = (each.get("data_offsets", [0])[-1] for each in header.values())
                return size < file.tell() + max(ends, default=0)
        except ValueError:
            return True
        return not size or (file.read(2) == b"PK" and not zipfile.is_zipfile(file))

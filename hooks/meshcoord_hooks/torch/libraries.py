"""Sees a library's training begin. With --snapshots, its loop goes to the client's adapter."""

from meshcoord_hooks import steps
from meshcoord_hooks.hints import Any


def note_trainers_start(handler: Any, args: Any, state: Any, *_: object, **__: object) -> None:
    steps.note_start(is_resumed=bool(state.global_step))


def note_lightnings_start(loop: Any) -> None:
    steps.note_start(is_resumed=bool(loop.trainer.global_step))


def before_train(trainer: Any, *_: object, **__: object) -> Any:
    from meshcoord._loops.trainer import attach

    return attach(trainer)


def before_fit(trainer: Any, *_: object, **__: object) -> Any:
    from meshcoord._loops.lightning import attach

    return attach(trainer)


def before_load(checkpointer: Any, *_: object, **__: object) -> None:
    from meshcoord._loops.torchtitan import attach

    attach(checkpointer)

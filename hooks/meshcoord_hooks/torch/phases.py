"""Wraps the calls in which torch loads data, runs a backward pass, or waits for other ranks.

The wrappers tell the step timer of each change of phase, and the recorder of each send and recv.
They do nothing until the process is in a world of several ranks.
"""

from __future__ import annotations

import _thread
import functools
import os
import sys

from meshcoord_hooks import features, step_memory, steps
from meshcoord_hooks.features import COLLECTIVES, SLOW_RANKS
from meshcoord_hooks.hints import Any
from meshcoord_hooks.torch import losses, stack_notes, timing
from meshcoord_hooks.torch.recorder import ANY_PEER, Recorder
from meshcoord_hooks.torch.timing import BACKWARD, LOADING, WAITING

# Methods of ProcessGroup, by the start of their names. NCCL runs them on the caller's own stream.
_COLLECTIVES = (
    *("allreduce", "allgather", "_allgather", "all_gather", "alltoall", "all_to_all", "barrier"),
    *("broadcast", "gather", "monitored_barrier", "reduce", "_reduce_scatter", "scatter"),
)

recorder = Recorder()
timer = timing.StepTimer(steps.so_far, lambda: timing.clock_of(_torch))
# How often the training thread has issued an operation, or waited for one.
communications = 0
_torch: Any = None
# The thread that made the world, or 0 while there is nothing to watch.
_training_thread = 0
# The operations that the script holds and hasn't finished waiting for, each with its message.
_unawaited: Any = {}


def has_unawaited() -> bool:
    """Whether an unfinished operation may be one that the script overlaps with its work."""
    return bool(_unawaited)


def is_unawaited(work: Any) -> bool:
    return bool(work.__hash__) and work in _unawaited


def follow_world(torch: Any) -> None:
    global _torch
    _torch, c10d = torch, torch.distributed.distributed_c10d
    COLLECTIVES.wrap(
        c10d, "_update_default_pg", lambda *_, **__: lambda _: _on_world(c10d.group.WORLD)
    )
    COLLECTIVES.undo.append(lambda: _on_world(None))
    os.register_at_fork(after_in_child=lambda: _on_world(None))


def wrap_collectives(torch: Any) -> None:
    import weakref

    global _unawaited
    _unawaited, group = weakref.WeakKeyDictionary(), torch.distributed.ProcessGroup
    for name in [name for name in vars(group) if name.startswith(_COLLECTIVES)]:
        COLLECTIVES.wrap(group, name, _during(WAITING, _before_collective))
    for name in ("send", "recv", "recv_anysource"):
        COLLECTIVES.wrap(group, name, _during(WAITING, functools.partial(_before_message, name)))
    COLLECTIVES.wrap(torch.distributed.Work, "wait", _during(WAITING, _before_wait))
    COLLECTIVES.wrap(torch._C.Future, "wait", waiting)


def hide(dynamo: Any) -> None:
    """Have torch.compile pass over our wrappers, as it does over the calls that they wrap."""
    ours = (sys.modules[Recorder.__module__], timing, losses, stack_notes, features, step_memory)
    dynamo.trace_rules.SKIP_DIRS += [__file__, *(module.__file__ for module in ours)]
    dynamo.trace_rules._recompile_re()


def _on_world(world: Any) -> None:
    global _training_thread
    _training_thread = _thread.get_ident() if world is not None and world.size() > 1 else 0
    row = None if world is None else steps.map_memory()
    is_gloo = world is not None and world.name() == "gloo"
    stack_notes.begin(row if is_gloo else None, _training_thread)
    recorder.on_world(_torch, world)


def _before_collective(*arguments: object, **named: object) -> Any:
    # The script goes on past one that is asynchronous, which is noted only in its wait.
    if not getattr(named.get("opts", arguments[-1]), "asyncOp", True):
        stack_notes.note(overlaps=has_unawaited())
    return _keep


def _during(phase: int, also: Any = None) -> Any:
    """A `before` for `Feature.wrap` that is in this phase during the call. `also` is another."""

    def before(*arguments: object, **options: object) -> Any:
        global communications
        after = _training_thread and also and also(*arguments, **options)
        if not (_training_thread and _is_training()):
            return after
        earlier = timer.enter(phase)
        if phase == WAITING:
            communications += 1
        return lambda result: (timer.enter(earlier), after and after(result))

    return before


def _is_training() -> bool:
    """A device's backward pass has a thread of its own, for which the script's waits."""
    return _thread.get_ident() == _training_thread or _torch._C._current_graph_task_id() != -1


def _before_message(
    method: str, group: object, tensors: object = (), peer: Any = None, *_: object, **named: Any
) -> Any:
    peer = ANY_PEER if "any" in method else named.get("dstRank", named.get("srcRank", peer))
    message = recorder.count_message(group, int(peer), method.partition("_")[0])
    return lambda work: _keep(work, message)


def _keep(work: Any, message: object = None) -> None:
    if isinstance(work, _torch.distributed.Work) and work.__hash__:
        _unawaited[work] = message
    else:
        stack_notes.forget()  # No wait of ours will follow.


def _before_wait(work: Any, *_: object, **__: object) -> Any:
    recorder.on_wait()
    if not is_unawaited(work):
        return None
    stack_notes.note(overlaps=len(_unawaited) > 1)
    if (message := _unawaited[work]) and _is_training():
        recorder.awaited = message

    def after(has_ended: bool) -> None:
        _unawaited.pop(work, None)
        stack_notes.forget()
        if message:
            recorder.on_awaited(message, work if has_ended else None)

    return after


def _before_other_wait(*_: object, **__: object) -> Any:
    stack_notes.note(overlaps=has_unawaited())
    return stack_notes.forget


def _before_backward(outputs: Any = (), *_: object, **__: object) -> Any:
    """DDP waits for its gradients in a callback at the pass's end. Queue ours before it."""
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    root = getattr(outputs[0], "grad_fn", None) if outputs else None
    is_outermost = _torch._C._current_graph_task_id() == -1
    if not (root and is_outermost and _thread.get_ident() == _training_thread):
        return None
    if _torch.compiler.is_compiling() or getattr(compiled, "compiled_autograd_enabled", False):
        return None

    stack_notes.begin_backward(overlaps=has_unawaited())

    def queue_ours(*_: object) -> None:
        with SLOW_RANKS:
            _torch.autograd.Variable._execution_engine.queue_callback(lambda: timer.enter(WAITING))

    hook = root.register_prehook(queue_ours)

    def after(_: object) -> None:
        hook.remove()
        stack_notes.end_backward()

    return after


waiting, loading = _during(WAITING, _before_other_wait), _during(LOADING)
backward = _during(BACKWARD, _before_backward)

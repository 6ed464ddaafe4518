"""What is certain of a rank that stands still. A deadlock is proven from nothing else.

Each test here names what is known to be unable to move. Whatever it doesn't name may move.
"""

from __future__ import annotations

import sys

from meshcoord_hooks import features
from meshcoord_hooks.hints import Any
from meshcoord_hooks.torch import phases
from meshcoord_hooks.torch.timing import WAITING

# These modules' threads log, draw or carry batches, and run nothing of the script's.
_BYSTANDERS = (
    *("tqdm.", "rich.", "wandb.", "sentry_sdk.", "tensorboard.", "tensorboardX."),
    *("torch.utils.data._utils.pin_memory", "torch._inductor.compile_worker."),
    *("multiprocessing.queues", "multiprocessing.resource_sharer"),
)
# What such a thread runs on.
_PLUMBING = ("threading", "queue", "selectors", "socket", "asyncio", "multiprocessing")
# These wait for what the flight recorder may not list, or give up by themselves.
_UNRECORDED = ("monitored_barrier", "wait_event")
_WAITS_FOR_DEVICE = ("item", "cpu", "synchronize", "_cuda_synchronize")


def can_act(top: Any) -> bool:
    """Whether the thread with this innermost frame may do anything while the others are blocked."""
    place = _module(top), top.f_code.co_name
    if place == ("threading", "wait"):
        if top.f_locals.get("timeout") is None:
            return False
    elif place == ("concurrent.futures.thread", "_worker"):
        return False
    modules = [_module(frame) for frame in walk(top)]
    others = [module for module in modules if not module.startswith(_BYSTANDERS)]
    return others == modules or any(each.partition(".")[0] not in _PLUMBING for each in others)


def serves_calls() -> bool:
    """Whether other processes can have this one run code, through torch's RPC."""
    is_serving = getattr(
        sys.modules.get("torch.distributed.rpc"), "_is_current_rpc_agent_set", bool
    )
    return bool(is_serving())


def _is_wrapper(frame: Any) -> bool:
    return frame.f_globals is vars(features) and "usual" in frame.f_code.co_freevars


def awaits_operation(top: Any) -> bool:
    """Whether this frame's call returns only once an operation in the flight record has ended."""
    if _module(top) == "torch._ops":
        return str(top.f_locals.get("self")).startswith("_c10d_functional.wait_tensor")
    if top.f_code.co_name == "_engine_run_backward":  # At whose end DDP waits for its gradients.
        return phases.timer.phase == WAITING
    if not _is_wrapper(top):
        return _method_being_called(top) in _WAITS_FOR_DEVICE and device_awaits_operation()
    if top.f_code.co_name == "wait":
        arguments, options = top.f_locals["arguments"], top.f_locals["options"]
        timeouts = (*arguments[1:], *options.values())
        return bool(arguments) and phases.is_unawaited(arguments[0]) and not any(timeouts)
    return phases.timer.phase == WAITING and top.f_code.co_name not in _UNRECORDED


def awaits_world(top: Any, size: str | None) -> bool:
    """Whether it is making a world of this size. It may be making another, with other processes."""
    calls = (frame for frame in walk(top) if frame.f_code.co_name == "init_process_group")
    return any(str(frame.f_locals.get("world_size")) in ("-1", size) for frame in calls)


def device_awaits_operation() -> bool:
    """Whether the script has had its device wait for every operation, and one is unfinished."""
    return not phases.has_unawaited() and phases.recorder.device_is_behind()


def walk(frame: Any) -> list[Any]:
    """A thread's frames, the innermost first."""
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _module(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))


def _method_being_called(frame: Any) -> str:
    """Its name, if it takes no argument. A compiled method has no frame of its own."""
    done = sys.modules["dis"].get_instructions(frame.f_code)
    *_, loading, call = (e for e in done if e.offset <= frame.f_lasti and e.opname != "PRECALL")
    is_call = call.opname in ("CALL", "CALL_METHOD") and call.arg == 0
    return loading.argval if is_call and loading.opname in ("LOAD_METHOD", "LOAD_ATTR") else ""

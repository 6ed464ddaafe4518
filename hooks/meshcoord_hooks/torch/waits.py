"""What is certain of a rank that stands still. A deadlock is proven from nothing else.

Each test here names what is known to be unable to move. Whatever it doesn't name may move.
"""

from __future__ import annotations

import os
import sys

from meshcoord_hooks import features
from meshcoord_hooks.hints import Any
from meshcoord_hooks.torch import phases
from meshcoord_hooks.torch.timing import WAITING

# These modules' threads log, draw or carry batches, and run nothing of the script's.
_BYSTANDERS = (
    *("tqdm.", "rich.", "wandb.", "sentry_sdk.", "tensorboard.", "tensorboardX."),
    *("torch.utils.data._utils.pin_memory", "torch._inductor.compile_worker."),
    *("lightning.pytorch.callbacks.progress.", "pytorch_lightning.callbacks.progress."),
    *("multiprocessing.queues", "multiprocessing.resource_sharer"),
    *("meshcoord._snapshots.mappings", "meshcoord._agent_link"),
)
# By the names of their threads: torch's own, and those of CUDA's driver and of Arrow.
_COMPILED_BYSTANDERS = ("pt_", "gloo", "cuda", "jemalloc", "AwsEventLoop")
# The system call in which a thread waits for another. Its fourth argument is the timeout.
_FUTEX = {"x86_64": "202", "aarch64": "98"}
# A longer timeout is taken for a last resort, and not for a way to ask whether a peer is there.
_SHORT_SECONDS = 300
_NOT_THE_SCRIPTS = ("torch.", "meshcoord", "runpy")
# What such a thread runs on.
_PLUMBING = (
    "threading",
    "queue",
    "selectors",
    "socket",
    "asyncio",
    "multiprocessing",
    "contextlib",
)
# These wait for what the flight recorder may not list, or give up by themselves.
_UNRECORDED = ("monitored_barrier", "wait_event")
_WAITS_FOR_DEVICE = ("item", "cpu", "synchronize", "_cuda_synchronize")

_groups_threads: set[int] = set()


def note_groups_threads(*_: object, **__: object) -> Any:
    """Around the making of a group. Some builds of torch give its threads no names."""
    earlier = _threads()
    return lambda _: _groups_threads.update(_threads() - earlier)


def can_act(top: Any) -> bool:
    """Whether the thread with this innermost frame may do anything while the others are blocked."""
    frames = walk(top)
    if _is_idle(top) or any(map(_serves_idle_pool, frames)):
        return False
    modules = [_module(frame) for frame in frames]
    others = [module for module in modules if not module.startswith(_BYSTANDERS)]
    return others == modules or any(each.partition(".")[0] not in _PLUMBING for each in others)


def compiled_threads_can_act(pythons: set[int | None]) -> bool:
    """Whether a thread that Python didn't start may yet call into it. NCCL's own look like that."""
    if phases.recorder.uses_nccl():
        return False
    for thread in _threads() - pythons - _groups_threads:
        try:
            name, call = (_read(f"/proc/self/task/{thread}/{file}") for file in ("comm", "syscall"))
        except OSError:
            return True
        number, *arguments = call.split()
        is_parked = number == _FUTEX.get(os.uname().machine) and arguments[3] == "0x0"
        if not (is_parked or name.startswith(_COMPILED_BYSTANDERS)):
            return True
    return False


def may_give_up(top: Any, waited: int) -> bool:
    """Whether the script has set a short timeout that may yet fire, and could catch its error."""
    frames = walk(top)
    calls = (frame for frame in frames if _module(frame) == "torch.distributed.distributed_c10d")
    timeouts = [*phases.recorder.timeouts(), *(call.f_locals.get("timeout") for call in calls)]
    seconds = (each.total_seconds() for each in timeouts if hasattr(each, "total_seconds"))
    scripts = (each for each in frames if not _module(each).startswith(_NOT_THE_SCRIPTS))
    return any(max(0, waited - 5) < each <= _SHORT_SECONDS for each in seconds) and any(
        map(_is_in_try, scripts)
    )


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


def _is_idle(top: Any) -> bool:
    """Whether only another thread can wake it."""
    if (place := (_module(top), top.f_code.co_name)) == ("threading", "wait"):
        return top.f_locals.get("timeout") is None
    if place == ("multiprocessing.pool", "worker"):
        return top.f_locals.get("func") is None
    return place == ("concurrent.futures.thread", "_worker")


def _serves_idle_pool(frame: Any) -> bool:
    """A pool of processes has threads of its own, which run callbacks only while it has work."""
    place = _module(frame), frame.f_code.co_name
    if place == ("concurrent.futures.process", "wait_result_broken_or_wakeup"):
        return not frame.f_locals["self"].pending_work_items
    return place[0] == "multiprocessing.pool" and frame.f_locals.get("cache") == {}


def _is_in_try(frame: Any) -> bool:
    """A `with` counts too. So does everything before Python 3.11, which has no table of them."""
    entries = getattr(sys.modules["dis"].Bytecode(frame.f_code), "exception_entries", None)
    return entries is None or any(each.start <= frame.f_lasti < each.end for each in entries)


def _threads() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def _read(path: str) -> str:
    with open(path, "rb") as file:
        return file.read().decode(errors="replace")


def _module(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))


def _method_being_called(frame: Any) -> str:
    """Its name, if it takes no argument. A compiled method has no frame of its own."""
    done = sys.modules["dis"].get_instructions(frame.f_code)
    *_, loading, call = (e for e in done if e.offset <= frame.f_lasti and e.opname != "PRECALL")
    is_call = call.opname in ("CALL", "CALL_METHOD") and call.arg == 0
    return loading.argval if is_call and loading.opname in ("LOAD_METHOD", "LOAD_ATTR") else ""

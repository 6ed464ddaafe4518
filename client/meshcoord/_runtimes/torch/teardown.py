"""Destroying process groups: now, or later where NCCL would wait for ever.

Its teardown waits for the other ranks of the host, and for every CUDA graph that has captured one
of its calls. A thread with a time limit is no way out: if it came back while Python was
finalizing, it would abort the process.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import os

import torch
import torch.distributed as dist

from meshcoord._runtimes.torch import private

# Groups that torch has forgotten, and that are still connected. Their destructors would wait too.
_put_off: list[dist.ProcessGroup] = []


def destroy(groups: list[dist.ProcessGroup] | None) -> None:
    """None stands for the world, and every group in it."""
    for group in [None] if groups is None else groups:
        dist.destroy_process_group(group)


def put_off(groups: list[dist.ProcessGroup] | None, device: torch.device) -> None:
    """Have torch forget the groups, as `destroy` does, and leave the rest to `finish`."""
    _put_off.extend(private.forget(groups))
    atexit.register(_at_exit, os.getpid(), device)


def finish() -> None:
    if _put_off and not has_cuda_graph():
        while _put_off:
            _put_off.pop(0).shutdown()


def has_cuda_graph() -> bool:
    """Whether a graph is alive. We can't see whether it has captured a collective."""
    if not torch.cuda.is_initialized():
        return False
    return any(issubclass(type(each), torch.cuda.CUDAGraph) for each in gc.get_objects())


def _at_exit(pid: int, device: torch.device) -> None:
    if os.getpid() == pid and device.type == "cpu":
        _put_off.clear()  # Gloo's threads can abort an interpreter that is finalizing.
    else:
        # So that no destructor runs. The end of the process closes the connections.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_put_off))

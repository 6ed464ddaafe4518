"""Destroys process groups without waiting, where NCCL would wait for ever.

NCCL's teardown waits for the other ranks, and for each CUDA graph that has captured a call of its.
Scripts destroy their groups in a `finally`, so a failed one would never even print its error.
A thread with a time limit is no way out: it would abort a Python that is finalizing.

So torch forgets the groups as usual, and their communicators stay open until a group is next made.
"""

from __future__ import annotations

import atexit
import functools
import gc
import os
import sys

from meshcoord_hooks import ending
from meshcoord_hooks.features import TEARDOWN
from meshcoord_hooks.hints import Any, Callable
from meshcoord_hooks.torch import captures

# The calls that were put off. They hold the groups, whose destructors would wait too.
_put_off: list[Callable[[], object]] = []


def wrap(torch: Any) -> None:
    c10d = torch.distributed.distributed_c10d
    destroy = c10d.destroy_process_group

    def destroy_process_group(*arguments: object, **options: object) -> object:
        would_block, ending.has_peers = False, True
        with TEARDOWN:
            backends = ",".join(c10d._world.pg_backend_config.values()).split(",")
            # Gloo closes its sockets and waits for no one.
            would_block = ending.is_failing() and not all(b.endswith("gloo") for b in backends)
        call = functools.partial(destroy, *arguments, **options)
        return without_waiting(call, is_gloo=False) if would_block else call()

    for module in (c10d, torch.distributed):
        TEARDOWN.replace(module, "destroy_process_group", destroy_process_group)
    TEARDOWN.wrap(c10d, "_new_process_group_helper", finish)


def without_waiting(destroy: Callable[[], object], is_gloo: bool) -> object:
    """Make a call that destroys groups, and put off the parts of it that wait."""
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    waits = ((c10d.ProcessGroup, "shutdown"), (c10d, "_release_nvshmem_team_pool"))
    usual = [(owner, name, vars(owner)[name]) for owner, name in waits if name in vars(owner)]
    for owner, name, _ in usual:
        setattr(owner, name, _for_later(getattr(owner, name)))
    atexit.register(_at_exit, os.getpid(), is_gloo)
    try:
        return destroy()
    finally:
        for owner, name, function in usual:
            setattr(owner, name, function)


def _for_later(call: Callable[..., object]) -> Callable[..., None]:
    return lambda *given, **named: _put_off.append(functools.partial(call, *given, **named))


def finish(*_: object, **__: object) -> None:
    if _put_off and not has_cuda_graph():
        while _put_off:
            _put_off.pop(0)()


def has_cuda_graph() -> bool:
    """Whether a graph is alive. We can't see whether it has captured a collective."""
    torch = sys.modules["torch"]
    objects = gc.get_objects() if torch.cuda.is_initialized() else ()
    graphs = captures.graph_classes(torch)
    return any(issubclass(type(each), graphs) for each in objects)


def _at_exit(pid: int, is_gloo: bool) -> None:
    import ctypes

    if is_gloo and os.getpid() == pid:
        _put_off.clear()  # Gloo's threads can abort an interpreter that is finalizing.
    else:
        # So that no destructor runs. The end of the process closes the connections.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_put_off))

"""A backend whose collectives are Gloo's, and whose teardown is NCCL's; and NCCL's waits.

NCCL's guide says that every rank of a node must call ncclCommDestroy, or it hangs. A communicator
that is left to its destructor is aborted, which also waits for its peers.
"""

import ctypes
import functools
import itertools
import json
import os
import threading
import time

import torch
import torch.distributed as dist

NAME = "fake_nccl"
HAS_NEW_NCCL = torch.__version__ >= "2.15"
_shutdowns = itertools.count()


def _make(store, rank, size, timeout):
    _Destructor.open_groups += 1
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _shutdown(group):
    stem = f"destroy-{os.environ['TORCHELASTIC_RESTART_COUNT']}-{next(_shutdowns)}"
    open(f"{stem}-{os.environ['RANK']}", "w").close()
    while not all(os.path.exists(f"{stem}-{rank}") for rank in range(group.size())):
        time.sleep(0.01)
    _Destructor.open_groups -= 1


class _Destructor:
    open_groups = 0

    def __del__(self, sleep=time.sleep):
        if self.open_groups:
            sleep(600)


def install(script):
    """`script` is the globals of __main__, which Python empties as it finalizes."""
    dist.Backend.register_backend(NAME, _make, devices=["cpu"])
    dist.ProcessGroup.shutdown = _shutdown
    script["_destructor"] = _Destructor()


def record_as_nccl():
    """Move Gloo's flight record to NCCL's recorder, with NCCL's names and states."""
    native = torch._C._distributed_c10d
    gloos, pickled = native._dump_fr_trace_json, native._dump_fr_trace

    def new_nccls(*arguments, backend="gloo"):
        """From 2.16 on, one hook of torch's writes both Gloo's record and NCCL's."""
        return gloos(*arguments).replace(b"gloo:", b"nccl2:") if backend == "nccl2" else b"{}"

    if HAS_NEW_NCCL:
        native._dump_fr_trace_json = new_nccls
        native._dump_fr_trace = lambda backend="gloo", **options: pickled(**options)
        return

    def nccls(*arguments):
        record = json.loads(gloos(*arguments))
        for entry in record.get("entries", ()):
            entry["profiling_name"] = entry["profiling_name"].replace("gloo", "nccl")
            entry["state"] = "completed" if entry["retired"] else "scheduled"
        return json.dumps(record)

    native._dump_nccl_trace, native._dump_nccl_trace_json = pickled, nccls
    native._dump_fr_trace_json = lambda *_: "{}"


def register_as_new_nccl():
    """Make NAME a backend that torch itself takes for ProcessGroupNCCL2, and records as that."""

    class Backend(torch._C._distributed_c10d.Backend):
        def __init__(self, store, rank, size, timeout):
            super().__init__(rank, size)
            self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

        def getBackendName(self):
            return "nccl2"

        def allreduce(self, *arguments):
            return self._gloo.allreduce(*arguments)

        def broadcast(self, *arguments):
            return self._gloo.broadcast(*arguments)

    dist.Backend.register_backend(NAME, Backend, devices=["cpu"])


def _spinner():
    """An object whose `int()` spins in C, as a wait for CUDA does, and what ends that."""
    libc, lock = ctypes.CDLL(None), ctypes.pointer(ctypes.c_int())
    libc.pthread_spin_init(lock, 0), libc.pthread_spin_lock(lock)
    spin = functools.partial(libc.pthread_spin_lock, lock)
    return type(
        "Result", (), {"__int__": staticmethod(spin)}
    )(), lambda *_: libc.pthread_spin_unlock(lock)


def all_reduce(group=None):
    """It returns at once, and `int()` of its result blocks until it is over."""
    result, release = _spinner()
    dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().add_done_callback(
        release
    )
    return result


def computation(until):
    """`int()` of it is one long call, which ends when this file is there."""
    result, release = _spinner()

    def end():
        while not os.path.exists(until):
            time.sleep(0.05)
        release()

    threading.Thread(target=end).start()
    return result

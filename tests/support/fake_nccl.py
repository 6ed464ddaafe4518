"""A backend whose collectives are Gloo's, and whose teardown is NCCL's; and NCCL's waits.

NCCL's guide says that every rank of a node must call ncclCommDestroy, or it hangs. A communicator
that is left to its destructor is aborted, which also waits for its peers.
"""

import ctypes
import functools
import itertools
import json
import os
import time

import torch
import torch.distributed as dist

NAME = "fake_nccl"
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
    gloos = native._dump_fr_trace_json

    def nccls(*arguments):
        record = json.loads(gloos(*arguments))
        for entry in record.get("entries", ()):
            entry["profiling_name"] = entry["profiling_name"].replace("gloo", "nccl")
            entry["state"] = "completed" if entry["retired"] else "scheduled"
        return json.dumps(record)

    native._dump_nccl_trace, native._dump_nccl_trace_json = native._dump_fr_trace, nccls
    native._dump_fr_trace_json = lambda *_: "{}"


def all_reduce(group=None):
    """It returns at once. `int()` of its result spins in C until it is over, as CUDA would."""
    libc, lock = ctypes.CDLL(None), ctypes.pointer(ctypes.c_int())
    libc.pthread_spin_init(lock, 0), libc.pthread_spin_lock(lock)
    work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
    work.get_future().add_done_callback(lambda _: libc.pthread_spin_unlock(lock))
    spin = functools.partial(libc.pthread_spin_lock, lock)
    return type("Result", (), {"__int__": staticmethod(spin)})()

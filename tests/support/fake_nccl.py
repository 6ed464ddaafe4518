"""A backend whose collectives are Gloo's, and whose teardown is NCCL's.

NCCL's guide says that every rank of a node must call ncclCommDestroy, or it hangs. A communicator
that is left to its destructor is aborted, which also waits for its peers.
"""

import itertools
import os
import time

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

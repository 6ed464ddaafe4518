"""One rank with 1 GiB in this many tensors. It times snapshot() and restore(), and their peers."""

import ctypes
import os
import statistics
import sys
import time
from functools import partial

import cues
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import meshcoord

TENSORS, TIMES = int(sys.argv[1]), 7


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def usual(work):
    """With a pause after each, for whatever it leaves to the background."""
    return statistics.median((seconds(work), time.sleep(0.5))[0] for _ in range(TIMES))


def bare_copy():
    for source, target in zip(state.values(), targets, strict=True):
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)


def async_save():
    began = time.perf_counter()
    saving = dcp.async_save(state, checkpoint_id="checkpoint")
    blocked = time.perf_counter() - began
    saving.result()
    return blocked


def overlapped(is_promised):
    """With a second's wait for a GPU in place of the forward and backward pass."""
    weights = nn.ParameterList(state.values())
    trained = {"model": weights, "optimizer": (optimizer := torch.optim.SGD(weights))}
    take = partial(session._snapshots.take, wait=False, is_promised=is_promised)

    def blocked():
        taking = seconds(lambda: take(next(steps), trained))
        time.sleep(1)
        return taking + seconds(optimizer.step)

    return statistics.median(blocked() for _ in range(TIMES))


session, steps = meshcoord.init(), iter(range(1, 100))
state = {str(n): torch.full((2**28 // TENSORS,), float(session.generation)) for n in range(TENSORS)}
targets = [torch.ones_like(tensor) for tensor in state.values()]
if session.generation == 0:
    for _ in range(3):
        session.snapshot(next(steps), state)
    ours = usual(lambda: session.snapshot(next(steps), state))
    theirs = statistics.median(async_save() for _ in range(3))
    overlaps = {"overlapped": overlapped(True), "checked": overlapped(False)}
    session.snapshot(next(steps), state)
    cues.tell(snapshot=ours, bare=usual(bare_copy), async_save=theirs, **overlaps)
    os._exit(1)
restoring = seconds(lambda: session.restore(state))
assert not any(tensor.any() for tensor in state.values())
cues.tell(restore=restoring, bare=usual(bare_copy))

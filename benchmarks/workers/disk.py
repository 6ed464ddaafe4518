"""One rank with 1 GiB in 64 tensors. It takes snapshots while its agent writes some to disk."""

import os
import statistics
import threading
import time
from pathlib import Path

import cues
import torch
import torch.distributed.checkpoint as dcp

import meshcoord

WRITES, STEP_SECONDS = 3, 0.3


def plain_write():
    began = time.perf_counter()
    with open("plain", "wb", buffering=0) as file:
        for tensor in state.values():
            file.write(tensor.numpy().data)
        os.fsync(file.fileno())
    plain.append(time.perf_counter() - began)
    os.remove("plain")


def async_save(number):
    began = time.perf_counter()
    saving = dcp.async_save(state, checkpoint_id=f"checkpoint-{number}")
    blocked = time.perf_counter() - began
    saving.result()
    return blocked, time.perf_counter() - began


def is_writing():
    return any(Path("kept").glob(".scratch-*/*.offer"))


session = meshcoord.init()
state = {str(n): torch.rand(2**22) for n in range(64)}
saves = [async_save(number) for number in range(WRITES)]
# Each of the agent's writes is followed by a plain one, beside the same training.
plain, peer = [], None

# By whether a write was going on: how long each call of snapshot() took.
calls, writes, began, step = {False: [], True: []}, [], None, 0
while len(plain) < 1 + WRITES:
    at = time.perf_counter()
    session.snapshot(step := step + 1, state)
    if peer and not peer.is_alive():  # By now all buffers have been used.
        calls[began is not None].append(time.perf_counter() - at)
    while (now := time.perf_counter()) < at + STEP_SECONDS:
        if is_writing():
            began = began or now
        elif began:
            writes.append(now - began)
            began = None
            (peer := threading.Thread(target=plain_write)).start()
        time.sleep(0.005)
cues.tell(
    write=statistics.median(writes[1:]),
    plain=statistics.median(plain[1:]),
    usual=statistics.median(calls[False]),
    meanwhile=statistics.median(calls[True]),
    longest=max(calls[True]),
    async_blocked=statistics.median(blocked for blocked, _ in saves),
    async_write=statistics.median(whole for _, whole in saves),
)

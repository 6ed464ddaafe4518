"""Ranks whose states differ. It takes a mode, and each rank's bytes and number of arrays."""

import os
import socket
import statistics
import sys
import time

import cues
import numpy
import psutil

import meshcoord

MODE, SIZE, ARRAYS = sys.argv[1], *map(int, sys.argv[2:])
session = meshcoord.init(groups=MODE == "shared link")
data = numpy.random.default_rng(session.rank).integers(2**63, size=SIZE // 8)
state = {str(n): each.copy() for n, each in enumerate(numpy.array_split(data, ARRAYS))}
del data


def sent():
    return psutil.net_io_counters(pernic=True)["eth1"].bytes_sent


def one_copy(step):
    """Seconds in snapshot(), and from there until the host has sent the last of it."""
    session.barrier()
    before, began = sent(), time.monotonic()
    session.snapshot(step, state)
    returned, ranks = time.monotonic(), int(os.environ["LOCAL_WORLD_SIZE"])
    seen, ended = before, returned
    while seen - before < SIZE * ranks or time.monotonic() < ended + 3:
        time.sleep(0.01 * ranks)
        if sent() > seen + 2**14:
            seen, ended = sent(), time.monotonic()
    return returned - began, ended - returned


def one_flow():
    """Bytes a second from rank 0 to rank 1."""
    size, address = SIZE // 8, (os.environ["SECOND_HOST"], 5000)
    server = socket.create_server(address) if session.rank else None
    session.barrier()
    with server.accept()[0] if server else socket.create_connection(address) as connection:
        began = time.monotonic()
        connection.makefile("rb").read(size) if server else connection.sendall(bytes(size))
        return size / (time.monotonic() - began)


def train(steps, work):
    kept = session.restore(state)
    if session.generation:
        sys.exit(cues.tell(restored=kept.step if kept else 0))
    for step in range(1, steps + 1):
        yield work()
        session.snapshot(step, state)
        session.step(step)
        print("step", step, flush=True)


if MODE == "copies":
    taking, copying = zip(*[one_copy(step) for step in range(1, 6)][2:], strict=True)
    cues.tell(taking=statistics.median(taking), copying=statistics.median(copying))
    cues.wait("measured")
    cues.tell(flow=one_flow() if os.path.exists("one flow") else 0)
elif MODE == "lost host":
    list(train(10**6, lambda: (time.sleep(0.25), session.barrier())))
else:
    import torch

    def exchange():
        time.sleep(0.3)
        began = time.monotonic()
        torch.distributed.all_reduce(torch.ones(2**21))
        return time.monotonic() - began + 0.3

    before, steps = sent(), list(train(50, exchange))
    cues.tell(step=statistics.mean(steps[5:]), rate=(sent() - before) / sum(steps))

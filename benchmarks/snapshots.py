"""What snapshots of 1 GiB cost in time and memory, beside a bare copy and a bare socket."""

import asyncio
import mmap
import socket
import statistics
import threading
import time
from functools import partial
from pathlib import Path

from benchmarks.figures import measure
from meshcoord_agent.snapshots.checksums import checksum
from meshcoord_agent.snapshots.peers import copying
from meshcoord_agent.snapshots.peers.listener import Listener
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_protocol.snapshots import PartId, Peer, SnapshotId
from tests.support.harness import scratch_lab

WORKER = Path(__file__).parent / "workers/snapshots.py"
GIB, TIMES = 2**30, 5


def on_one_host(tensors):
    with scratch_lab() as lab:
        lab.write("train.py", WORKER.read_text())
        agent = lab.meshrun("--max-restarts", 1, "--no-warm", "train.py", tensors)
        taking, restoring = agent.exits(0).facts
    return {
        "snapshot() blocks, s": taking["snapshot"],
        "  over a bare copy": taking["snapshot"] / taking["bare"],
        "  over dcp.async_save": taking["snapshot"] / taking["async_save"],
        "with wait=False, snapshot() and the next step wait, over that": (
            taking["overlapped"] / taking["snapshot"]
        ),
        "  the same for a library's loop": taking["checked"] / taking["snapshot"],
        "restore() from the host's memory, s": restoring["restore"],
        "  over a bare copy, then": restoring["restore"] / restoring["bare"],
    }


def bare_socket():
    """Seconds from one thread's memory to another's, both of which have been used before."""
    source, target = (
        memoryview(mmap.mmap(-1, GIB, mmap.MAP_SHARED | mmap.MAP_POPULATE)) for _ in "st"
    )
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
        server.accept()[0] as receiver,
    ):
        began = time.perf_counter()
        threading.Thread(target=sender.sendall, args=[source]).start()
        assert receiver.recv_into(target, GIB, socket.MSG_WAITALL) == GIB
        return time.perf_counter() - began


async def to_a_peer(uses_tls):
    """The agent's own sender and listener. Meanwhile, the event loop's longest delay is noted."""
    ours, theirs, delays = PartStore(print), PartStore(print), []
    listener = Listener(
        theirs, socket.create_server(("127.0.0.1", 0)), "127.0.0.1", uses_tls, print
    )

    async def note_delays():
        while True:
            began = time.perf_counter()
            await asyncio.sleep(0.001)
            delays.append(time.perf_counter() - began - 0.001)

    times, bare = [], []
    for number in range(2 + TIMES):
        part = ours.add_own(PartId(SnapshotId(0, 0, number, number), 0, 2), ranks=1)
        await ours.provide(part, 0, GIB + 64)
        part.sizes[0], part.blocks[0] = GIB + 64, await checksum(part, 0, [GIB, 64])
        part.is_whole, part.written = True, {0}
        noting, began = asyncio.create_task(note_delays()), time.perf_counter()
        assert await copying.hand_over(ours, [Peer("peer", listener.endpoint)])
        times.append(time.perf_counter() - began)
        noting.cancel()
        bare.append(bare_socket())
    await listener.close()
    ours.drop_all(), theirs.drop_all()
    seconds = statistics.median(times[-TIMES:])
    return {
        "a copy to a peer, GiB/s": 1 / seconds,
        "  as a share of a bare socket's rate": statistics.median(bare) / seconds,
        "  the event loop's longest delay, s": max(delays),
    }


if __name__ == "__main__":
    trials = {f"{count} tensors": partial(on_one_host, count) for count in (4, 64)}
    trials["two agents' code"] = lambda: asyncio.run(to_a_peer(uses_tls=False))
    trials["the same with TLS"] = lambda: asyncio.run(to_a_peer(uses_tls=True))
    measure("snapshots", __doc__, trials)

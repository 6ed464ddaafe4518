"""What real clients cost the one TCPStore: torch's own use of it, and what init() adds."""

import contextlib
import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import psutil

from benchmarks.figures import measure
from meshcoord._runtimes.torch.call_matching import CallMatcher
from meshcoord_protocol.worker import Delegation
from tests.support.harness import scratch_lab

RANKS, RANKS_PER_HOST = int(os.environ.get("RANKS", 16384)), 8
SERVER = """
    import signal, sys
    from torch.distributed import TCPStore
    store = TCPStore("127.0.0.1", int(sys.argv[1]), is_master=True, wait_for_workers=False)
    print("listening")
    signal.pause()
"""


def meet(stores, group, first):
    """As `init()` does, for a group of ranks of which the first speaks for all."""
    ours = Delegation(tuple(range(first, first + group)), ("",) * group)
    agent = SimpleNamespace(ask=lambda request: ours)
    CallMatcher(stores[first], first, RANKS).meet_first("init()", "", 600, agent)


def trial(group):
    from torch.distributed import TCPStore

    with scratch_lab() as lab:
        port, figures = int(lab.address.partition(":")[2]), {}
        (started := lab.python(lab.script(SERVER), port)).wait_for("listening")
        server = psutil.Process(started.pid)

        @contextlib.contextmanager
        def cpu_seconds(name):
            before = sum(server.cpu_times()[:2])
            yield
            time.sleep(0.2)
            figures[f"{name}, CPU s"] = sum(server.cpu_times()[:2]) - before

        before = server.memory_info().rss
        with cpu_seconds("every rank connects"):
            stores = [TCPStore("127.0.0.1", port, wait_for_workers=False) for _ in range(RANKS)]
        figures["their connections, MB"] = (server.memory_info().rss - before) / 1e6
        stores[0].set("id", "x" * 128)
        with cpu_seconds("every rank reads a key, as for NCCL's id"):
            for store in stores:
                store.get("id")
        with cpu_seconds("init()'s meeting"), ThreadPoolExecutor(RANKS // group) as threads:
            list(threads.map(partial(meet, stores, group), range(0, RANKS, group)))
        return figures


if __name__ == "__main__":
    os.environ["RES_OPTIONS"] = "attempts:0"  # torch looks up a name for each connection.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    trials = {"once a rank": partial(trial, 1), "once a host": partial(trial, RANKS_PER_HOST)}
    measure("tcp_store", f"The TCPStore's cost for {RANKS:,} ranks", trials)

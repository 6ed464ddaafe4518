"""Seconds for which a job's barriers stall when the leading coordinator fails.

It needs etcd on the path. Run it as `python -m benchmarks.failover`.
"""

import contextlib
import signal
import statistics
import tempfile
import time
from pathlib import Path
from random import Random

from meshcoord_coordinator.stores.etcd_election import LEASE_SECONDS
from tests.etcd import Etcd
from tests.harness import Lab, free_port

RUNS = 5
FAULTS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP, "terminated": signal.SIGTERM}
SCRIPT = """
    import time, meshcoord
    session = meshcoord.init(groups=False)
    print("ready", session.generation)
    while True:
        began = time.monotonic()
        session.barrier()
        if (stalled := time.monotonic() - began) > 0.1 and session.rank == 0:
            print(f"stalled {stalled:.3f} s")
        time.sleep(0.01)
"""


def trial(lab, signum, pause):
    etcd = Etcd(lab, [None] * 3)
    addresses, coordinators = [f"127.0.0.1:{free_port()}" for _ in range(2)], []
    for lab.address in addresses:
        coordinators.append(lab.serve("--store", etcd.url()))
    lab.address = ",".join(addresses)
    a, b = lab.agents("--no-warm", lab.script(SCRIPT))
    a.wait_for("ready"), b.wait_for("ready")
    time.sleep(pause)  # The fault should fall anywhere between two renewals of the lease.
    earlier = a.out.count("stalled")
    coordinators[0].signal(signum)
    seconds = float(a.wait_for(r"stalled (\S+) s", times=earlier + 1))
    assert "ready 1" not in a.out, "the workers were restarted"
    return seconds


if __name__ == "__main__":
    for fault, signum in FAULTS.items():
        times = []
        for run in range(RUNS):
            with tempfile.TemporaryDirectory() as tmp, contextlib.closing(Lab(Path(tmp))) as lab:
                times.append(trial(lab, signum, 1 + Random(run).random()))
        median = statistics.median(times)
        spread, leases = f"{min(times):.2f} to {max(times):.2f}", median / LEASE_SECONDS
        print(f"leader {fault}: {median:.2f} s ({spread}), or {leases:.2f} leases")

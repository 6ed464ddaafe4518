"""Seconds for which a job's barriers stall when the leading coordinator fails.

It needs etcd on the path.
"""

import re
import signal
import time
from functools import partial
from random import Random

from benchmarks.figures import measure
from meshcoord_coordinator.stores.etcd.leader_election import LEASE_SECONDS
from tests.support.etcd import Etcd
from tests.support.harness import free_port, scratch_lab

CHANCE = Random(0)
FAULTS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP, "terminated": signal.SIGTERM}
SCRIPT = """
    import time, meshcoord
    session = meshcoord.init(groups=False)
    print("ready", session.generation)
    while True:
        began = time.monotonic()
        session.barrier()
        print(f"passed, having stalled {time.monotonic() - began:.3f} s")
        time.sleep(0.01)
"""


def stall(lab, signum):
    etcd = Etcd(lab, [None] * 3)
    addresses, coordinators = [f"127.0.0.1:{free_port()}" for _ in range(2)], []
    for lab.address in addresses:
        coordinators.append(lab.serve("--store", etcd.url()))
    lab.address = ",".join(addresses)
    a, b = lab.agents("--no-warm", lab.script(SCRIPT))
    a.wait_for("ready"), b.wait_for("ready")
    time.sleep(1 + CHANCE.random())  # Anywhere between two renewals of the lease.
    earlier = len(a.out)
    coordinators[0].signal(signum)
    coordinators[1].wait_for("leading, in term")
    a.wait_for("passed", times=a.out.count("passed") + 50)
    seconds = max(map(float, re.findall(r"stalled (\S+) s", a.out[earlier:])))
    assert "ready 1" not in a.out, "the workers were restarted"
    return seconds


def trial(signum):
    with scratch_lab() as lab:
        return {"stall, s": stall(lab, signum)}


if __name__ == "__main__":
    trials = {fault: partial(trial, signum) for fault, signum in FAULTS.items()}
    measure("failover", f"When the leader fails, with leases of {LEASE_SECONDS} s", trials)

"""A launch on 16 hosts through real sshds: `meshrun --hosts`, beside a bare parallel ssh."""

import contextlib
import shlex
import time

from benchmarks.figures import measure
from tests.support.harness import BIN, scratch_lab
from tests.support.network import Network
from tests.support.sshd import Sshds

HOSTS = 16


def launcher(lab, cluster, laptop):
    return lab.meshrun("--hosts", f"node[1-{HOSTS}]", "train.py", inside=laptop)


def bare(lab, cluster, laptop):
    """The first agent embeds the coordinator, so there is one process fewer to start."""
    head = cluster.machines["node1"].address
    agent = f"cd {lab.folder} && {BIN}/meshrun --nnodes {HOSTS} --master-addr {head} --node-rank"
    each = (f"ssh -T node{n + 1} {shlex.quote(f'{agent} {n} train.py')} &" for n in range(HOSTS))
    return lab.start("sh", "-c", " ".join([*each, "wait"]), inside=laptop)


def trial(start):
    with contextlib.closing(Network()) as network, scratch_lab() as lab:
        cluster = Sshds(lab, [network.machine() for _ in range(HOSTS)])
        # It imports no framework, whose cost both would share.
        lab.script("import cues; cues.tell()")
        lab.coordinator("token").exits(0)
        laptop, began = network.machine(), time.monotonic()
        process = start(lab, cluster, laptop)
        process.wait_for_facts(HOSTS)
        started = time.monotonic() - began
        process.exits(0)
        return {"s until every worker runs": started, "s until the exit": time.monotonic() - began}


if __name__ == "__main__":
    measure("ssh", __doc__, {"--hosts": lambda: trial(launcher), "bare ssh": lambda: trial(bare)})

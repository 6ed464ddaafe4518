"""Time to place 16,384 hosts x 8 devices, beside merely sorting their names."""

import random
import statistics
import timeit

from meshcoord_coordinator.placement.axis_spans import axis_spans
from meshcoord_coordinator.placement.plan import place
from meshcoord_coordinator.placement.topology import natural
from meshcoord_protocol.job import Host, JobSpec
from meshcoord_protocol.mesh import Mesh

HOSTS = [Host(f"node{n}", "", 8, topology=f"z{n // 2000}/r{n // 18}") for n in range(16_384)]
random.Random(0).shuffle(HOSTS)
SPEC = JobSpec(len(HOSTS), Mesh.parse("pp=16,dp=-1,cp=4,tp=8"))


def sort_names():
    return sorted(HOSTS, key=lambda host: natural(host.id))


def plan():
    made = place(SPEC, HOSTS)
    return made.digest, axis_spans(made, {host.id: host for host in HOSTS})


if __name__ == "__main__":
    peer, ours = (
        statistics.median(timeit.repeat(work, "import gc; gc.enable()", number=1, repeat=5))
        for work in (sort_names, plan)
    )
    print(f"\n{len(HOSTS)} hosts x 8 devices, mesh {SPEC.mesh}; median of 5 runs")
    print(f"plan {ours:.2f} s, sorting the names {peer:.3f} s: {ours / peer:.0f}x as long")

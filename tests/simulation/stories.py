"""Short stories that teach the protocol. Their transcripts are in `transcripts/`.

`python -m tests.simulation.stories` writes those again.
"""

from pathlib import Path
from signal import SIGTERM

from meshcoord_agent.core.events import EndingSignal
from tests.simulation.cluster import SimulatedCluster

FOLDER = Path(__file__).with_name("transcripts")


def _training(*names):
    """A job of two hosts, with its start left out of the transcript."""
    cluster = SimulatedCluster(nnodes=2, spares=len(names) - 2, max_restarts=1)
    hosts = cluster.start(*names, devices=1)
    cluster.transcript.lines.clear()
    return cluster, *hosts


def start_and_finish():
    cluster = SimulatedCluster(nnodes=2)
    cluster.transcript.note(
        "two agents join, and the first opens a port for the workers to meet at"
    )
    cluster.start("a", "b", devices=1)
    cluster.transcript.note("the workers exit with 0")
    cluster.finish()
    return cluster


def worker_failure():
    cluster, _, b = _training("a", "b")
    cluster.transcript.note("rank 1 raises. All hosts halt, and only then does generation 1 begin")
    b.workers[0].fail("ValueError: bad batch")
    cluster.run_until_training(generation=1)
    return cluster


def preemption():
    cluster, _, b, _ = _training("a", "b", "c")
    cluster.transcript.note("b's agent gets SIGTERM. All ranks stop in one step, and c takes over")
    b.handle(EndingSignal(SIGTERM))
    cluster.run_until_training(generation=1)
    return cluster


def failover():
    cluster, _, _ = _training("a", "b")
    cluster.replace_coordinator()
    cluster.transcript.note("both sides repeat their state. The workers never notice")
    cluster.clock.run(2)
    return cluster


STORIES = (start_and_finish, worker_failure, preemption, failover)

if __name__ == "__main__":
    for story in STORIES:
        (FOLDER / f"{story.__name__}.txt").write_text(str(story().transcript))

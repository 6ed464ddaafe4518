"""Hosts that have finished importing all come at once: the time until each knows its rank."""

from functools import partial

from benchmarks.figures import measure
from tests.support.harness import ROOT, scratch_lab
from tests.support.swarm import TOKEN

VARIABLES = {"PYTHONPATH": str(ROOT), "MESHCOORD_TOKEN": TOKEN, "OMP_NUM_THREADS": "1"}


def trial(way):
    figures = {}
    for hosts in (16, 64):
        with scratch_lab(sweep=True) as lab:
            if way == "meshcoord":
                lab.serve(env=VARIABLES)
            meeting = lab.python(
                "-m", "benchmarks.workers.meet", way, hosts, lab.address, env=VARIABLES
            )
            figures[f"{hosts} hosts, s"] = float(meeting.wait_for(r"seconds (\S+)\n"))
    return figures


if __name__ == "__main__":
    trials = {way: partial(trial, way) for way in ("c10d", "meshcoord")}
    measure("rendezvous", "Until every host knows its rank, with a process for each", trials)

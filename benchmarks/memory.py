"""Whether the daemons grow with the jobs and generations that they have seen."""

import asyncio

import psutil

from meshcoord_agent.connection.leader_lookup import Coordinators
from meshcoord_protocol.address import Address
from tests.support import harness
from tests.support.pretend_agent import PretendAgent

# By the first mark, the bounds on events and on ended jobs have been reached.
MARKS = (300, 1300)
SCRIPT = f"""
    import os, cues
    if (restarts := int(os.environ["TORCHELASTIC_RESTART_COUNT"])) in {MARKS}:
        cues.give(f"at-{{restarts}}"), cues.wait(f"measured-{{restarts}}")
    raise SystemExit(restarts < {MARKS[-1]})
"""


def footprint(process):
    measured = psutil.Process(process.pid)
    return measured.memory_info().rss / 2**20, measured.num_fds()


def show(what, footprints):
    (before, files_before), (after, files_after) = footprints
    files = f"{files_before} then {files_after} open files"
    print(f"{what}: {before:.1f} then {after:.1f} MiB, or {after / before:.3f}x; {files}")


def jobs(lab):
    coordinator, footprints = lab.serve("--insecure"), []
    where = Coordinators([Address.parse(lab.address)], lambda: None)

    async def run_all():
        for number in range(1, MARKS[-1] + 1):
            await PretendAgent(where, f"job-{number}").run()
            if number in MARKS:
                footprints.append(footprint(coordinator))

    asyncio.run(run_all())
    show("coordinator, over 1,000 jobs", footprints)


def generations(lab):
    coordinator, footprints = lab.serve(), []
    agent = lab.agent("a", "--max-restarts", MARKS[-1], lab.script(SCRIPT), nnodes=1)
    for mark in MARKS:
        harness.wait_until((lab.folder / f"at-{mark}").exists)
        footprints.append((footprint(coordinator), footprint(agent)))
        lab.cue(f"measured-{mark}")
    agent.exits(0)
    for name, its in zip(("coordinator", "agent"), zip(*footprints, strict=True), strict=True):
        show(f"{name}, over 1,000 generations", its)


if __name__ == "__main__":
    harness.PATIENCE = 600
    for measure in (jobs, generations):
        with harness.scratch_lab() as lab:
            measure(lab)

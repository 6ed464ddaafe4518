import contextlib
import os
from pathlib import Path

import pytest

# Each generation restores, tells what it got, and then takes snapshots up to the step in a file.
SCRIPT = """
    import os, sys, time, cues, numpy, meshcoord

    session = meshcoord.init(groups=False)
    size = int(os.environ.get("SIZE", 100_000))
    state = {"own": numpy.zeros(size, os.environ.get("OWN_DTYPE")), "same": numpy.zeros(size)}
    kept = session.restore(state)
    done = kept.step if kept else 0
    values = {name: numpy.unique(array).tolist() for name, array in state.items()}
    cues.tell(generation=session.generation, step=kept and kept.step, pid=os.getpid(), **values)
    while not session.should_stop:
        if os.path.exists(order := f"order-{session.generation}") and session.rank == 0:
            exec(open(order).read())
        if os.path.exists("until") and done < int(open("until").read()):
            done += 1
            state["own"][:], state["same"][:] = 1000 * session.rank + done, done
            session.snapshot(done, state)
            session.barrier()
            print("took", done)
        time.sleep(float(os.environ.get("PAUSE", 0.05)))
        session.step(done)
"""


class Counting:
    """A job whose state is its step. It needs no framework, and so starts quickly."""

    def __init__(self, lab):
        self.lab, self.agents = lab, {}

    def start(self, hosts, *flags, **settings):
        command = ("--max-restarts", 20, *flags, self.lab.script(SCRIPT))
        for host in hosts:
            self.agents[host] = self.lab.agent(host, *command, **settings)

    def put(self, name, text):
        self.lab.write("new", text)
        os.rename(self.lab.folder / "new", self.lab.folder / name)

    def run_until(self, step, copies=1):
        self.put("until", str(step))

        def is_there(status):
            snapshot = status["snapshot"] or {}
            return (snapshot.get("step"), snapshot.get("copies")) == (step, copies)

        return self.lab.status(until=is_there)

    def restored(self, generation, ranks=2):
        """What each rank got."""

        def told():
            facts = (each for agent in self.agents.values() for each in agent.facts)
            return sorted(
                (f for f in facts if f["generation"] == generation), key=lambda f: f["rank"]
            )

        self.lab.status(until=lambda _: len(told()) == ranks)
        return told()

    def buffers(self, host):
        """The paths of the agent's buffers that have memory, as a process of its user sees them."""
        found = {}
        for fd in Path(f"/proc/{self.agents[host].pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(fd).startswith("/memfd:meshrun") and fd.stat().st_blocks > 200:
                    found[fd.stat().st_ino] = fd
        return list(found.values())


@pytest.fixture
def counting(lab):
    return Counting(lab)

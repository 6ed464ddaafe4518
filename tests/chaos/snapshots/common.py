"""What the torch and JAX scripts share: a loader, and a loop that reports and dies on cue."""

import contextlib
import os
import random
import signal
import sys
import time
from pathlib import Path

import cues

from meshcoord._agent_link import AgentLink
from meshcoord_protocol.snapshots import Commit


class Loader:
    """Shuffles its rank's share of the samples anew for each epoch."""

    def __init__(self, samples):
        self._samples, self._left, self._random = samples, [], random.Random(samples[0])

    def __next__(self):
        self._left = self._left or self._random.sample(self._samples, len(self._samples))
        return self._left.pop()

    def state_dict(self):
        return {"left": list(self._left), "random": self._random.getstate()}

    def load_state_dict(self, state):
        self._left = state["left"]
        self._random.setstate(state["random"])


def die_before_commit():
    """Its buffer has been overwritten by then, and the agent hasn't been told."""
    send = AgentLink.send

    def send_or_die(self, request, *timeout):
        if isinstance(request, Commit):
            os.kill(os.getpid(), signal.SIGKILL)
        return send(self, request, *timeout)

    AgentLink.send = send_or_die


def obey(rank):
    with contextlib.suppress(FileNotFoundError):
        order = Path(f"order-{rank}").read_text()
        os.remove(f"order-{rank}")
        {"die in the copy": die_before_commit, "hang": lambda: time.sleep(600)}[order]()


def train(session, state, take_step, digest):
    """It goes on until there is a file `last`, and it has taken the step that is named there."""
    seconds, kept = float(sys.argv[2]), session.restore(state)
    done, state = (kept.step, kept.state) if kept else (0, state)
    cues.tell(rank=session.rank, generation=session.generation, start=done, digest=digest(state))
    if not kept:
        session.snapshot(0, state)
    while not (os.path.exists("last") and done >= int(Path("last").read_text())):
        time.sleep(seconds)
        state, done = take_step(state), done + 1
        with open("done", "a") as log:
            log.write(f"{session.generation} {done}\n")
        if "--digests" in sys.argv:
            cues.tell(rank=session.rank, step=done, digest=digest(state))
        obey(session.rank)
        session.snapshot(done, state)
        session.step(done)
        if session.should_stop:
            return
    cues.tell(rank=session.rank, end=done, digest=digest(state))

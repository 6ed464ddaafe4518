"""Fits a line, and suffers the fault that faults.json holds for each generation."""

import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

import cues
import numpy

import meshcoord

FAULTS, STEPS = json.loads(Path("faults.json").read_text())
SAVED = Path("checkpoint.json")


def strike(kind):
    print("about to", kind)
    match kind:
        case "raise":
            raise ValueError("bad batch")
        case "exit":
            sys.exit(7)
        case "return":
            sys.exit(0)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "segfault":
            ctypes.string_at(0)
        case "sleep":
            time.sleep(600)
        case "suspend":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "sigterm" | "full disk":
            os.kill(os.getpid(), signal.SIGTERM)


def save(session, step, weights):
    if session.rank == 0:
        draft = Path(f"draft-{session.generation}")
        draft.write_text(json.dumps([step, weights.tolist()]))
        draft.rename(SAVED)


def idle(session, total, step, until):
    """Make steps that change nothing, until this cue or a stop."""
    while not session.should_stop:
        if total(session, numpy.full(8, os.path.exists(until), numpy.float32))[0]:
            return
        session.step(step)
        time.sleep(0.02)


def train(total):
    """`total` sums an array over all ranks."""
    with meshcoord.init() as session:
        if session.generation:
            cues.wait(f"judged-{session.generation - 1}")
        done, weights = json.loads(SAVED.read_text()) if SAVED.exists() else (0, [0.0] * 8)
        weights = numpy.array(weights, numpy.float32)
        kind, rank, when = [*FAULTS, (None, None, None)][min(session.generation, len(FAULTS))]
        # Each generation would choose another, and so change the loss, if the first were forgotten.
        seed = session.decide("seed", lambda: session.generation)
        for step in range(done + 1, STEPS + 1):
            if step == when:
                cues.give(f"due-{session.generation}")
                idle(session, total, step, until=f"strike-{session.generation}")
                if session.rank == rank:
                    strike(kind)
                if kind.endswith("host") or kind in ("sigterm", "full disk"):
                    idle(session, total, step, until="never")
                    if (kind, session.rank) == ("full disk", rank):
                        Path("/dev/full").write_text("a checkpoint")
                    return save(session, step - 1, weights)

            random = numpy.random.default_rng([seed, step, session.rank])
            x = random.normal(size=(16, 8)).astype(numpy.float32)
            errors = x @ weights - x.sum(axis=1) - random.normal(size=16).astype(numpy.float32)
            weights -= 0.001 * total(session, x.T @ errors)
            session.step(step)
            if step % 2 == 0:
                save(session, step, weights)
        cues.tell(loss=float(total(session, numpy.full(8, errors @ errors))[0]))
    return None

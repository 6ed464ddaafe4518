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


def save(session, step, weights):
    if session.rank == 0:
        draft = Path(f"draft-{session.generation}")
        draft.write_text(json.dumps([step, weights.tolist()]))
        draft.rename(SAVED)


def train(total):
    """`total` sums an array over all ranks."""
    with meshcoord.init() as session:
        if session.generation:
            cues.wait(f"judged-{session.generation - 1}")
        done, weights = json.loads(SAVED.read_text()) if SAVED.exists() else (0, [0.0] * 8)
        weights = numpy.array(weights, numpy.float32)
        kind, rank, when = [*FAULTS, (None, None, None)][min(session.generation, len(FAULTS))]
        for step in range(done + 1, STEPS + 1):
            if step == when and kind.endswith("host"):
                cues.give(f"due-{session.generation}")
                while not session.should_stop:
                    total(session, weights)
                    session.step(step)
                    time.sleep(0.01)
                return save(session, step - 1, weights)
            if (step, session.rank) == (when, rank):
                strike(kind)

            random = numpy.random.default_rng([step, session.rank])
            x = random.normal(size=(16, 8)).astype(numpy.float32)
            errors = x @ weights - x.sum(axis=1) - random.normal(size=16).astype(numpy.float32)
            weights -= 0.001 * total(session, x.T @ errors)
            session.step(step)
            if step % 2 == 0:
                save(session, step, weights)
        cues.tell(loss=float(total(session, numpy.full(8, errors @ errors))[0]))
    return None

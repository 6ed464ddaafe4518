"""What the scripts share: their data, a log of all that happens, and failing on cue.

The scripts know nothing of meshcoord. Their arguments are words that switch things on.
"""

import contextlib
import functools
import hashlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy
import torch

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
WORDS = set(sys.argv[1:])
WORKERS = 2 if "workers" in WORDS else 0
ON_GPU = os.environ.get("DEVICE") == "cuda"


@functools.cache
def life():
    """How often this rank has started before, and the note at which the last rank now dies."""
    number = len(list(Path().glob(f"life-{RANK}-*")))
    Path(f"life-{RANK}-{number}").touch()
    plan = json.loads(Path("crashes").read_text()) if Path("crashes").exists() else []
    return number, plan[number] if len(plan) > number and RANK == WORLD - 1 else []


def note(kind, step, value=None):
    number, planned = life()
    with open("events", "a") as log:
        log.write(json.dumps([number, RANK, kind, step, value]) + "\n")
    if planned[:2] == [kind, step]:
        os.kill(os.getpid(), signal.SIGTERM if "stop" in planned else signal.SIGKILL)
        time.sleep(1)
    if kind == "step" and Path("slowly").exists():
        time.sleep(0.25)
        with contextlib.suppress(FileNotFoundError):
            os.remove(f"hang-{RANK}")
            time.sleep(600)


def digest(model):
    whole = (getattr(t, "full_tensor", lambda t=t: t)() for t in model.state_dict().values())
    return hashlib.md5(b"".join(t.detach().cpu().numpy().tobytes() for t in whole)).hexdigest()


class Samples(torch.utils.data.Dataset):
    """Each is augmented with every kind of generator."""

    def __init__(self, count, noise=0.1):
        self.x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        self.noise, self.own = noise, numpy.random.default_rng(RANK)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        drawn = torch.rand(4) + random.random() + numpy.random.rand() + self.own.random()
        return {"x": self.x[index] + self.noise * drawn, "labels": self.x[index].sum().sin()}


class Stream(torch.utils.data.IterableDataset):
    """It has no length, and shuffles in a buffer."""

    def __init__(self, count):
        self.x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))

    def __iter__(self):
        process, buffer = torch.utils.data.get_worker_info(), []
        for x in self.x[process.id :: process.num_workers] if process else self.x:
            buffer.append({"x": x + numpy.random.rand(), "labels": x.sum().sin()})
            if len(buffer) > 4:
                yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer


def network():
    """A wide one is large enough for its snapshots to be copied during the next step."""
    width = 2**17 if "wide" in WORDS else 16
    first, last = torch.nn.Linear(4, width), torch.nn.Linear(width, 1)
    layers = first, torch.nn.Dropout(0.2), torch.nn.Tanh(), last, torch.nn.Flatten(0)
    return torch.nn.Sequential(*layers)

"""What the scripts share: their data, a log of all that happens, and failing on cue.

The scripts know nothing of meshcoord. Their arguments are words that switch things on.
"""

import contextlib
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
# The lives of this rank so far. Unlike the count of restarts, it includes the planned ones.
LIFE = len(list(Path().glob(f"life-{RANK}-*")))
Path(f"life-{RANK}-{LIFE}").touch()
# In each life, the kind and step of the note at which the last rank dies, or asks for a "stop".
PLAN = json.loads(Path("crashes").read_text()) if Path("crashes").exists() else []
PLANNED = PLAN[LIFE] if len(PLAN) > LIFE else []


def note(kind, step, value=None):
    with open("events", "a") as log:
        log.write(json.dumps([LIFE, RANK, kind, step, value]) + "\n")
    if PLANNED[:2] == [kind, step] and RANK == WORLD - 1:
        os.kill(os.getpid(), signal.SIGTERM if "stop" in PLANNED else signal.SIGKILL)
        time.sleep(1)
    if kind == "step" and Path("slowly").exists():
        time.sleep(0.25)
        with contextlib.suppress(FileNotFoundError):
            os.remove(f"hang-{RANK}")
            time.sleep(600)


def digest(model):
    whole = (getattr(t, "full_tensor", lambda t=t: t)() for t in model.state_dict().values())
    return hashlib.md5(b"".join(t.detach().numpy().tobytes() for t in whole)).hexdigest()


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
    layers = torch.nn.Linear(4, 16), torch.nn.Dropout(0.2), torch.nn.Tanh(), torch.nn.Linear(16, 1)
    return torch.nn.Sequential(*layers, torch.nn.Flatten(0))

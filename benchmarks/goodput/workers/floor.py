"""The same training with free saves, forked anew from its imports at the moment of any fault."""

import itertools
import os
from pathlib import Path

import training

for generation in itertools.count():
    if not os.fork():
        os.environ["MASTER_PORT"] = str(29600 + generation)
        steps = (int(line.split()[2]) for line in Path("steps").read_text().splitlines())
        training.train(*training.build(), max(steps, default=0))
        os._exit(0)
    os.wait()

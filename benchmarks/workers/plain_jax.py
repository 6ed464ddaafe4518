"""An unmodified JAX script. Each worker logs the time of its first collective.

SIGUSR1 makes it raise.
"""

import os
import signal
import sys
import time

import jax
from jax.experimental import multihost_utils

signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
jax.distributed.initialize()
multihost_utils.process_allgather(1)
with open(sys.argv[1], "a") as log:
    log.write(f"{time.monotonic()} {jax.process_index()} {os.getpid()}\n")

for _ in range(6000):
    multihost_utils.process_allgather(1)
    time.sleep(0.05)

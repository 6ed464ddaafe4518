"""`make demo`, first part: kill a worker of an unmodified Trainer script, and get the same bits."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from demo import narrate, running

SCRIPT = os.path.relpath(Path(__file__).with_name("trainer.py"))
LOGS_BEFORE_THE_KILL = 2


def train(*flags):
    """Returns the weights' hash. With flags, rank 1 is killed once."""
    output = ""
    with running("meshrun", "--nproc-per-node", "2", *flags, SCRIPT, stdout=subprocess.PIPE) as job:
        for line in job.stdout:
            print(line, end="", flush=True)
            output += line
            if flags and "'loss'" in line and output.count("'loss'") == LOGS_BEFORE_THE_KILL:
                pid = int(re.search(r"rank 1 has pid (\d+)", output)[1])
                narrate(f"$ kill -9 {pid}    # rank 1")
                os.kill(pid, signal.SIGKILL)
        if job.wait():
            sys.exit(job.returncode)
    return re.search(r"hash is (\w+)", output)[1]


if __name__ == "__main__":
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    narrate("One word, one flag, one step:")
    disturbed = train("--max-restarts", "1", "--snapshot-every", "1")
    narrate("The same script, with no flag and no failure:")
    if train() != disturbed:
        sys.exit("The weights differ.")
    narrate("The weights are the same, bit for bit.")

import textwrap

import pytest

from tests.support.harness import ROOT

PRELUDE = """\
import datetime, os, threading, time, cues, fake_nccl, torch, torch.distributed as dist
from torch import nn
RANK, one = int(os.environ["RANK"]), torch.ones(1)
def load_batch():
    while not os.path.exists("go"): time.sleep(0.05)
"""
AS_NCCL = 'fake_nccl.record_as_nccl(); os.nice(19); dist.init_process_group("gloo")'


def stuck(lab, job):
    return lab.status(job, until=lambda status: status["stuck"])["stuck"]


@pytest.fixture
def launch(lab):
    """Start an unmodified torch script as a job of its own, so that long stalls can overlap."""
    lab.library("fake_nccl", (ROOT / "tests/support/fake_nccl.py").read_text())
    lab.serve()

    def launch(
        job, body, *flags, ranks=2, hosts="a", init='dist.init_process_group("gloo")', **more
    ):
        script = lab.write(f"{job}/train.py", f"{PRELUDE}{init}\n{textwrap.dedent(body)}")
        flags = ("--nproc-per-node", ranks // len(hosts), *flags, script)
        env = {"PYTHONPATH": f"{lab.environment['PYTHONPATH']}:{lab.folder}"}
        agents = [lab.agent(h, *flags, job=job, nnodes=len(hosts), env=env, **more) for h in hosts]
        return agents[0]

    return launch

"""Hangs and slow ranks in unmodified scripts, by NCCL's own flight recorder and CUDA's events."""

import re
import textwrap

import pytest

from tests.gpu.jobs import needs_gpu

pytestmark = pytest.mark.gpu

DDP = """
import os, time, torch, torch.distributed as dist
DEVICE, RANK = os.environ["DEVICE"], int(os.environ["RANK"])
dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(DEVICE))
optimizer, one = torch.optim.SGD(model.parameters()), torch.ones(8, device=DEVICE)
dist.send(one, 1) if RANK == 0 else dist.recv(one, 0)

def before_step(step):
{}

for step in range(10_000):
    before_step(step)
    (loss := model(one).sum()).backward()
    optimizer.step()
    loss.item()
"""
TIMEOUT = ("--hang-timeout", 4)
# Each has what rank 1 does at step 5, the flags, the rank to blame, and the verdict's words.
CASES = {
    "a rank that never comes": ("time.sleep(600)", TIMEOUT, 1, "all_reduce .* in before_step"),
    # NCCL would pair a broadcast from the other rank with its all_reduce, and both would go on.
    "different collectives": (
        "dist.broadcast(one.repeat(2**22), 1); one.cpu()",
        (),
        None,
        "ranks differ",
    ),
    "a recv that nothing sends": ("dist.recv(one, 0); one.cpu()", (), None, "recv 2"),
    "a rank that has left": ("raise SystemExit", (), 1, "still needed it"),
    "a kernel that doesn't end": ("torch.cuda._sleep(10**12)", TIMEOUT, None, "a device may be"),
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[needs_gpu] if "kernel" in case else []) for case in CASES]
)
def test_the_verdict_on(jobs, case, record_property):
    fault, flags, rank, words = CASES[case]
    script = DDP.format(textwrap.indent(f"if (RANK, step) == (1, 5):\n    {fault}", "    "))
    for agent in jobs.start(script, *flags):
        agent.exits(1)
    cause = jobs.lab.why()["cause"]
    record_property("verdict", cause["message"][:200])
    assert (cause["rank"], bool(re.search(words, cause["message"]))) == (rank, True)


@pytest.mark.alone
def test_a_slow_rank_is_named(jobs, record_property):
    jobs.start(DDP.format("    time.sleep(0.075 if RANK else 0.05)"))
    [straggler] = jobs.lab.status(until=lambda status: status["stragglers"])["stragglers"]
    record_property("straggler", straggler["message"])
    assert straggler["rank"] == 1

"""Failures on the device: each one's verdict, and the time from it to the next step."""

import re

import pytest

from tests.gpu.jobs import DEVICE
from tests.support.harness import needs_jax

pytestmark = pytest.mark.gpu
ON_GPU = DEVICE == "cuda"

# Rank 1 fails in its third step, once the test is ready, while rank 0 waits in a collective.
COMMON = """
import os, time, cues
DEVICE, RANK = os.environ["DEVICE"], int(os.environ["RANK"])
IS_FIRST = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

def after_step(step):
    if step == 0:
        cues.tell(stepped=time.monotonic())
    if step == 2 and RANK == 1 and IS_FIRST:
        cues.wait("fail")
        cues.tell(failed=time.monotonic())
        {fault}
"""
WITH_SESSION = """
import meshcoord, torch, torch.distributed as dist
with meshcoord.init() as s:
    for step in range(5):
        dist.all_reduce(total := torch.ones(1, device=s.device))
        assert total.item() == 2
        s.step()
        after_step(step)
"""
UNMODIFIED = """
import torch, torch.distributed as dist
dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
try:
    for step in range(5):
        dist.all_reduce(total := torch.ones(1, device=DEVICE))
        assert total.item() == 2
        after_step(step)
finally:
    dist.destroy_process_group()
"""
TRAINER = """
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers import Trainer, TrainerCallback, TrainingArguments

class Fails(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        after_step(state.global_step - 1)

sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=64, **sizes))
on_cpu = dict(use_cpu=True, ddp_backend="gloo") if DEVICE == "cpu" else {}
arguments = TrainingArguments("out", max_steps=5, save_strategy="no", disable_tqdm=True, **on_cpu)
texts = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 256
Trainer(model, arguments, train_dataset=texts, callbacks=[Fails()]).train()
"""
JAX = """
import jax
from jax.experimental import multihost_utils
jax.distributed.initialize()
assert jax.default_backend() == DEVICE.replace("cuda", "gpu")
for step in range(5):
    assert multihost_utils.process_allgather(jax.numpy.array(RANK)).tolist() == [0, 1]
    after_step(step)
"""
OUT_OF_MEMORY = "torch.empty(2**50, device=DEVICE)", "out of memory|can't allocate memory"
# With a collective in flight, NCCL's watchdog meets the error too, and aborts.
DEVICE_ASSERT = (
    "dist.all_reduce(torch.ones(1, device=DEVICE)[torch.tensor([9], device=DEVICE)]); total.item()",
    "device-side assert triggered" if ON_GPU else "index 9 is out of bounds",
)
CASES = {
    "out of memory in a session": (WITH_SESSION, *OUT_OF_MEMORY),
    "out of memory in an unmodified script": (UNMODIFIED, *OUT_OF_MEMORY),
    "a device assert": (UNMODIFIED, *DEVICE_ASSERT),
    "a killed worker": (UNMODIFIED, "os.kill(os.getpid(), 9)", "SIGKILL"),
    "a hang": (WITH_SESSION, "time.sleep(600)", "hung"),
    "out of memory in a Trainer": (TRAINER, *OUT_OF_MEMORY),
    "a JAX exception": (JAX, "raise ValueError('bad batch')", "ValueError: bad batch"),
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[needs_jax] if "JAX" in case else []) for case in CASES]
)
def test_a_restart_after(jobs, case, record_property):
    script, fault, error = CASES[case]
    flags = ("--max-restarts", 1, *(["--hang-timeout", 3] if "hang" in case else []))
    agents = jobs.start(COMMON.format(fault=fault) + script, *flags)
    if "Trainer" in case:
        for agent in agents:
            agent.wait_for_standbys(1, patience=150)  # Traced, Trainer's imports are slow.
    jobs.lab.cue("fail")
    facts = [told for agent in agents for told in agent.exits(0).facts]

    why = jobs.lab.why()
    record_property("verdict", why["cause"]["message"][:160])
    [failed] = [told["failed"] for told in facts if "failed" in told]
    again = max(told["stepped"] for told in facts if "stepped" in told)
    record_property("seconds to the next step", f"{again - failed:.2f}")
    record_property("of which to stop", f"{why['timings']['stopping']:.2f}")
    assert (why["cause"]["rank"], why["cause"]["hardware"], again > failed) == (1, False, True)
    assert re.search(error, why["cause"]["message"])
    assert not re.search("starting cold|not sharing", agents[0].err)


@pytest.mark.alone
def test_a_restart_finds_the_memory_free(jobs, record_property):
    """Each first worker, and a child that it forks, hold a quarter of the GPU."""
    script = """
        import os, time, cues, psutil, torch
        on_gpu = os.environ["DEVICE"] == "cuda"
        holders = [int(name[5:]) for name in os.listdir() if name.startswith("holds")]
        free, total = torch.cuda.mem_get_info() if on_gpu else (0, 2**30)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            cues.tell(free=free / total, left=list(filter(psutil.pid_exists, holders)))
            raise SystemExit
        held = torch.ones(total // 4, dtype=torch.uint8, device=os.environ["DEVICE"])
        is_child = os.fork() == 0
        cues.give(f"holds{os.getpid()}")
        while is_child or sum(name.startswith("holds") for name in os.listdir()) < 4:
            time.sleep(0.05)
        raise ValueError
    """
    facts = jobs.run(script, "--max-restarts", 1)
    assert [told["left"] for told in facts] == [[], []]
    if ON_GPU:
        record_property("free", f"{(free := min(told['free'] for told in facts)):.0%}")
        assert free > 0.8

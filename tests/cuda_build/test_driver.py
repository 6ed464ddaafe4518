"""With the CUDA builds of torch and JAX, no template or standby starts the driver.

torchao, DeepSpeed and bitsandbytes are installed, and Trainer imports the first.
"""

import subprocess
from pathlib import Path

import pynvml
import pytest

from tests.support.harness import ROOT

pytestmark = pytest.mark.cuda_build

TORCH = "torch.cuda.is_available()"
STACKS = {
    "torch": ("import torch, torch._dynamo, torch.distributed.fsdp, meshcoord", TORCH),
    "Trainer": ("from transformers import Trainer, LlamaForCausalLM; import torch", TORCH),
    "TRL": ("import peft, torch; from trl import SFTTrainer", TORCH),
    "Lightning": ("import lightning, torch", TORCH),
    "Flax": ("import jax, optax, orbax.checkpoint; from flax import nnx", "jax.devices()"),
}


@pytest.fixture
def calls(lab, tmp_path):
    """What processes with a title of ours have asked of the driver, and what workers have."""
    source, log = Path(__file__).with_name("libcuda.c"), tmp_path / "calls"
    for name in ("libcuda.so.1", "libcupti.so.13"):
        flags = ("-shared", "-fPIC", f"-Wl,-soname,{name}")
        subprocess.run(["cc", *flags, "-o", tmp_path / name, source], check=True)
    del lab.environment["CUDA_VISIBLE_DEVICES"]
    lab.environment |= {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_CALLS": str(log)}
    lab.environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def read():
        rows = [line.split(" ", 1) for line in log.read_text().splitlines()]
        ours = {call for call, title in rows if title.startswith("meshcoord ")}
        return ours - {"dlopen"}, [call for call, title in rows if "python" in title]

    return read


def restart_once(lab, imports, use, *flags, is_ahead=True):
    if "jax" in imports:
        lab.environment["LD_PRELOAD"] = "libcupti.so.13"
    lab.library("marker", "import sys; TITLE = open('/proc/self/cmdline').read()")
    script = lab.script(f"""
        import os, cues
        {imports}
        import marker
        {use}
        cues.tell(from_standby=marker.TITLE.startswith("meshcoord standby"))
        cues.wait("end")
        raise SystemExit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """)
    agent = lab.meshrun("--max-restarts", 1, *flags, script)
    agent.wait_for_facts(1), agent.wait_for_standbys(1)
    lab.cue("end")
    assert [told["from_standby"] for told in agent.exits(0).facts] == [False, is_ahead]
    return agent


@pytest.mark.parametrize("stack", STACKS)
def test_only_workers_start_the_driver(lab, calls, stack):
    agent = restart_once(lab, *STACKS[stack])
    ours, workers = calls()
    assert (ours, workers.count("cuInit") >= 2) == (set(), True)
    assert not any(sign in agent.err for sign in ("cold", "not sharing", "not running"))


@pytest.mark.parametrize(
    ("use", "what"),
    [("torch.cuda.init()", "the GPU driver"), ("jax.devices()", "JAX's backend")],
)
def test_an_import_that_would_start_it_is_left_to_the_workers(lab, calls, use, what):
    framework = use.partition(".")[0]
    lab.library("eager", f"import {framework}\ntry: {use}\nexcept BaseException: pass")
    agent = restart_once(lab, f"import {framework}, eager", "", is_ahead=False)
    assert f"eager.py:2: it starts {what}" in agent.err
    ours, workers = calls()
    assert (ours, workers.count("cuInit") >= 2) == (set(), True)


def test_with_gpus_torchaos_questions_are_answered_ahead_and_checked_by_the_worker(lab, calls):
    """NVML shows GPUs, and the stub has none. So the answers turn out to be wrong."""
    fake = f"runpy.run_path({str(ROOT / 'tests/support/fake_nvml.py')!r})"
    source = f"""
        import runpy, sys
        exec(open({pynvml.__file__!r}).read())
        globals().update({fake}["functions"](sys.modules[__name__], {fake}["machine"](1)))
    """
    lab.library("pynvml", source)
    imports = "import torch; from transformers import Trainer; import torchao.utils as ao"
    use = "assert not ao.is_sm_at_least_90()"
    agent = restart_once(lab, imports, use, "--preload", "pynvml", is_ahead=False)
    assert agent.err.count("\nmeshrun: starting cold: the imports had a wrong value for is_a") == 2
    assert ("not running" in agent.err, "not sharing" in agent.err) == (False, False)
    assert calls()[0] == set()

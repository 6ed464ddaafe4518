"""With the CUDA builds of torch and JAX, no template or standby starts the driver."""

import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.cuda_build

TORCH = "torch.cuda.is_available()"
STACKS = {
    "torch": ("import torch, torch._dynamo, torch.distributed.fsdp, meshcoord", TORCH),
    "Trainer": ("from transformers import Trainer, LlamaForCausalLM; import torch", TORCH),
    "Lightning": ("import lightning, torch", TORCH),
    "Flax": ("import jax, optax, orbax.checkpoint; from flax import nnx", "jax.devices()"),
}


@pytest.fixture
def calls(lab, tmp_path):
    """What processes with a title of ours have asked of the driver, and what workers have."""
    source, log = Path(__file__).with_name("libcuda.c"), tmp_path / "calls"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", source], check=True)
    del lab.environment["CUDA_VISIBLE_DEVICES"]
    lab.environment |= {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_CALLS": str(log)}
    lab.environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def read():
        rows = [line.split(" ", 1) for line in log.read_text().splitlines()]
        ours = {call for call, title in rows if title.startswith("meshcoord ")}
        return ours - {"dlopen"}, [call for call, title in rows if "python" in title]

    return read


def restart_once(lab, imports, use, *flags):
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
    assert [told["from_standby"] for told in agent.exits(0).facts] == [False, True]
    return agent


@pytest.mark.parametrize("stack", STACKS)
def test_only_workers_start_the_driver(lab, calls, stack):
    agent = restart_once(lab, *STACKS[stack])
    ours, workers = calls()
    assert (ours, workers.count("cuInit") >= 2) == (set(), True)
    assert not any(sign in agent.err for sign in ("cold", "not preloading", "not importing"))


@pytest.mark.parametrize(
    ("framework", "use", "what"),
    [("torch", TORCH, "the GPU driver"), ("jax", "jax.devices()", "JAX's backend")],
)
def test_an_import_that_would_start_it_is_left_to_the_workers(lab, calls, framework, use, what):
    lab.library("eager", f"import {framework}\ntry: {use}\nexcept BaseException: pass")
    agent = restart_once(lab, f"import {framework}, eager", "", "--preload", "eager")
    assert f"not preloading eager: importing eager starts {what}" in agent.err
    assert f"not importing eager ahead of a restart: it starts {what}" in agent.err
    ours, workers = calls()
    assert (ours, workers.count("cuInit") >= 2) == (set(), True)

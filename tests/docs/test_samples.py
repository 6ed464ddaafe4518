"""Every Python sample in the manual, run as it stands, and the quick start from end to end."""

import os
import signal

import pytest

from tests.docs.manual import PAGES, command_lines, samples
from tests.support.harness import BIN, ROOT, free_port

pytestmark = pytest.mark.ecosystem

QUICK_START = ROOT / "docs/quickstart.md"
SAMPLES = {
    f"{page.stem}-{number}": sample
    for page in PAGES
    for number, sample in enumerate(samples(page, "python"))
    if page != QUICK_START
}
# What the samples take for granted.
GIVEN = """
import os, random, sys, meshcoord, torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

model, loss, config, state = torch.nn.Linear(8, 8), torch.ones(1), {}, {"weights": torch.ones(8)}
start, steps, save, train_step, load_checkpoint = 0, 3, print, dict, lambda state: 0
optimizer, scheduler, loader, checkpoint_step = {}, {}, {}, 0
"""
GIVEN_TO_TRAINER = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

model = GPT2LMHeadModel(GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1))
args, data = TrainingArguments("out", max_steps=2), [{"input_ids": [1, 2], "labels": [1, 2]}] * 8
"""
GIVEN_TO_LIGHTNING = """
import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel

model, data = BoringModel(), None
"""
# A sample that restarts would do so for ever.
SESSION = "session = meshcoord.init()\nif session.generation: sys.exit()\n"


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=list(SAMPLES))
def test_a_sample_runs(lab, sample):
    if "meshcoord.Client(" in sample:
        lab.serve()
        waits = lab.write("waits.py", "import cues; print('ready'); cues.wait('never')")
        for agent in [lab.agent(f"node{n}", waits, job="gpt", nnodes="1:2") for n in (6, 7)]:
            agent.wait_for("ready")
        sample = "import meshcoord\n" + sample.replace("node1:29400,node2:29400", lab.address)
        lab.python(lab.script(sample)).exits(0)
        assert lab.status("gpt")["phase"] == "stopped"
    elif "load_snapshot(" in sample:
        takes = lab.write(
            "takes.py", f"{GIVEN}\nmeshcoord.init().snapshot(7, dict(model=model))\n1/0"
        )
        lab.meshrun("--snapshot-dir", "kept", takes).exits(1)
        loads = lab.python(lab.script(GIVEN + sample.replace("/shared/gpt", "kept")))
        assert loads.exits(0).out == "7 ['model.weight', 'model.bias']\n"
    elif "meshcoord.launch(" in sample:
        script = lab.script(f"import meshcoord\n{sample}\nprint(results[-1])")
        assert lab.python(script).exits(0).out == "{'dp': 1, 'tp': 1}\n"
    elif "_callback()" in sample:
        given = GIVEN_TO_LIGHTNING if "lightning" in sample else GIVEN_TO_TRAINER
        script = lab.script(given + sample.replace("devices=8, num_nodes=2", "max_steps=2"))
        lab.meshrun(script, env={"HF_HUB_OFFLINE": "1"}).exits(0)
    else:
        given = "" if "import torch" in sample else GIVEN + SESSION * ("init(" not in sample)
        script = lab.script(given + sample)
        lab.meshrun("--nproc-per-node", 8, "--mesh", "pp=2,dp=2,tp=2", script).exits(0)


def test_the_quick_start_works_as_written(lab):
    lab.script(*samples(QUICK_START, "python"))
    text = "".join(samples(QUICK_START, "sh|console")).replace("127.0.0.1:29400", lab.address)
    lines = command_lines(text.replace("29401", str(free_port())))
    moved = {"MESHCOORD_LISTEN": lab.address}

    def run_next(**variables):
        program, *words = next(lines)
        asking = {"MESHCOORD_COORDINATOR": lab.address} if program == "coordinator" else {}
        return lab.start(BIN / program, *words, env=moved | asking | variables)

    assert "step 20, loss" in run_next().exits(0).out
    run_next().wait_for("listening on")
    agents = [run_next(STEPS="10000") for _ in "ab"]
    lab.status("demo")
    watching = run_next()
    watching.wait_for("steps +step")
    os.kill(lab.status("demo")["ranks"][3]["pid"], signal.SIGKILL)
    lab.status("demo", until=lambda status: status["generation"] and status["progress"])
    assert "rank 3 on host" in run_next().exits(0).out
    assert run_next().exits(0).out == "job demo stopped\n"
    assert all(agent.exits(3) for agent in agents)
    assert "job demo: stopped" in watching.exits(0).out
    assert next(lines, None) is None

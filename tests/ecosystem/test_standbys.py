"""Trainer, Lightning and Flax, as their users write them, come back from standbys."""

import os
import re
import signal

import pytest

from tests.support.harness import LONG_LAST_CALL, needs_jax

pytestmark = [pytest.mark.ecosystem, pytest.mark.timeout(400)]

# It tells which modules of these packages the script's own process had to load.
WATCH = """
import os, sys, cues
loaded = []
def watch(event, arguments):
    if event == "exec" and "site-packages" in getattr(arguments[0], "co_filename", ""):
        loaded.append(arguments[0].co_filename.partition("site-packages/")[2])
sys.addaudithook(watch)
os.mkdir(f"run-{os.environ['MASTER_PORT']}-{os.environ['RANK']}")

def finish(**facts):
    cues.tell(pid=os.getpid(), loaded=len(loaded), **facts)
    cues.wait("never")
"""
TRAINER = """
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
config = AutoConfig.for_model(
    "llama", vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
    num_attention_heads=2, attention_dropout=0.1,
)
arguments = TrainingArguments(
    "out", max_steps=4, per_device_train_batch_size=2, dataloader_num_workers=1, use_cpu=True,
    ddp_backend="gloo", save_steps=2, disable_tqdm=True,
)
texts = [[(row * column) % 16 for column in range(8)] for row in range(32)]
data = Dataset.from_dict({"input_ids": texts, "labels": texts})
result = Trainer(AutoModelForCausalLM.from_config(config), arguments, train_dataset=data).train()
finish(loss=result.training_loss)
"""
FLAX = """
import flax.linen as nn, jax, numpy as np, optax, orbax.checkpoint as ocp

jax.distributed.initialize()
model, x = nn.Dense(4), np.ones((2, 4), np.float32)
weights, optimizer = model.init(jax.random.key(0), x), optax.adam(0.1)
loss_of = lambda weights: (model.apply(weights, x) ** 2).mean()
updates, _ = optimizer.update(jax.grad(loss_of)(weights), optimizer.init(weights))
weights = jax.device_get(optax.apply_updates(weights, updates))
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(os.path.abspath(f"saved-{os.environ['MASTER_PORT']}"), weights)
finish(loss=float(loss_of(weights)))
"""
LIGHTNING = """
import lightning, torch
from lightning.pytorch.utilities import rank_zero_only

finish(is_zero=bool(rank_zero_only(lambda: True)()), world=int(os.environ["WORLD_SIZE"]))
"""


@pytest.fixture(autouse=True)
def offline(lab):
    lab.environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.mark.parametrize(
    "source", [pytest.param(TRAINER, id="trainer"), pytest.param(FLAX, id="flax", marks=needs_jax)]
)
def test_a_restart_loads_no_library_and_gives_the_cold_loss(lab, source):
    flags = ("--nproc-per-node", 2, "--max-restarts", 1, lab.script(WATCH + source))
    cold = lab.meshrun("--no-warm", *flags)
    expected = cold.wait_for_facts(2)[0]
    cold.signal(signal.SIGKILL)

    agent = lab.meshrun(*flags)
    first = agent.wait_for_facts(2)[0]
    agent.wait_for_standbys(2)
    os.kill(first["pid"], signal.SIGKILL)
    second = agent.wait_for_facts(4)[1]
    assert first["loss"] == second["loss"] == expected["loss"]
    assert expected["loaded"] > first["loaded"] > 100
    assert second["loaded"] == 0
    assert "not importing" not in agent.err


def test_rank_zero_only_is_right_after_a_restart_a_takeover_and_a_resize(lab):
    def start(host):
        return lab.agent(host, "--max-restarts", 1, LONG_LAST_CALL, script, nnodes="1:2")

    def latest(agent, count):
        [told] = [t for t in agent.wait_for_facts(count) if t["pid"] not in seen]
        seen.add(told["pid"])
        assert told["is_zero"] == (told["rank"] == 0)
        return told

    script, seen = lab.script(WATCH + LIGHTNING), set()
    lab.serve()
    a, b = start("a"), start("b")
    latest(a, 1)
    victim = latest(b, 1)["pid"]
    a.wait_for_standbys(1), b.wait_for_standbys(1)
    spare = start("c")

    os.kill(victim, signal.SIGKILL)
    assert [latest(agent, 2)["loaded"] for agent in (a, b)] == [0, 0]
    b.wait_for_standbys(1), spare.wait_for_standbys(1)

    a.signal(signal.SIGKILL)
    assert (latest(spare, 1)["rank"], latest(b, 3)["rank"]) == (0, 1)
    b.wait_for_standbys(1)

    spare.signal(signal.SIGKILL)
    alone = latest(b, 4)
    assert (alone["rank"], alone["world"]) == (0, 1)
    assert "lightning read RANK, which has changed" in b.err


@pytest.mark.parametrize(
    "imports",
    [
        "import datasets\nfrom transformers import Trainer",
        "import lightning, torch",
        "import torch, accelerate, numpy.random; torch.optim.SGD([torch.ones(1)])",
        "import os; os.mkdir('run'); import lightning",
        pytest.param("import flax.linen, jax, optax, orbax.checkpoint", marks=needs_jax),
    ],
)
def test_a_first_launch_keeps_all_that_the_template_has_imported(lab, imports):
    agent = lab.meshrun(lab.script(imports)).exits(0)
    [said] = re.findall("meshrun: .*", agent.err)
    assert "generation 0: mesh" in said


@needs_jax
def test_flax_can_be_preloaded(lab):
    script = lab.script("import jax, flax.linen, optax, orbax.checkpoint")
    agent = lab.meshrun("--preload", "flax.linen,optax,orbax.checkpoint", script).exits(0)
    [said] = re.findall("meshrun: .*", agent.err)
    assert "generation 0: mesh" in said

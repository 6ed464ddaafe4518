"""Trainer, Lightning and Flax, as their users write them, come back from standbys."""

import os
import re
import signal

import pytest

from tests.e2e.warm_start.restarting import last, restarted, write
from tests.support.harness import LONG_LAST_CALL, needs_jax

pytestmark = [pytest.mark.ecosystem, pytest.mark.timeout(400)]

# It tells whether the script's imports were made by another process, or before it was a worker.
WATCH = """
import os, cues
{}
import marker

def finish(**facts):
    cues.tell(pid=os.getpid(), is_ahead=marker.IS_AHEAD, **facts)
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


def watched(source):
    imports, _, rest = source.partition("\n\n")
    return WATCH.format(imports) + rest


@pytest.fixture(autouse=True)
def offline(lab):
    lab.library("marker", "IS_AHEAD = b'standby' in open('/proc/self/cmdline', 'rb').read()")
    lab.environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.mark.parametrize(
    "source", [pytest.param(TRAINER, id="trainer"), pytest.param(FLAX, id="flax", marks=needs_jax)]
)
def test_a_restart_finds_its_imports_made_and_gives_the_cold_loss(lab, source):
    flags = ("--nproc-per-node", 2, "--max-restarts", 1, lab.script(watched(source)))
    cold = lab.meshrun("--no-warm", *flags)
    expected = cold.wait_for_facts(2)[0]
    cold.signal(signal.SIGKILL)

    agent = lab.meshrun(*flags)
    first = agent.wait_for_facts(2)[0]
    agent.wait_for_standbys(2)
    os.kill(first["pid"], signal.SIGKILL)
    second = agent.wait_for_facts(4)[1]
    assert first["loss"] == second["loss"] == expected["loss"]
    assert (first["is_ahead"], second["is_ahead"], "not running" in agent.err) == (
        False,
        True,
        False,
    )


def test_rank_zero_only_is_right_after_a_restart_a_takeover_and_a_resize(lab):
    def start(host):
        return lab.agent(host, "--max-restarts", 1, LONG_LAST_CALL, script, nnodes="1:2")

    def latest(agent, count):
        [told] = [t for t in agent.wait_for_facts(count) if t["pid"] not in seen]
        seen.add(told["pid"])
        assert told["is_zero"] == (told["rank"] == 0)
        return told

    script, seen = lab.script(watched(LIGHTNING)), set()
    lab.serve()
    a, b = start("a"), start("b")
    latest(a, 1)
    victim = latest(b, 1)["pid"]
    a.wait_for_standbys(1), b.wait_for_standbys(1)
    spare = start("c")

    os.kill(victim, signal.SIGKILL)
    assert [latest(agent, 2)["is_ahead"] for agent in (a, b)] == [True, True]
    b.wait_for_standbys(1), spare.wait_for_standbys(1)

    a.signal(signal.SIGKILL)
    assert (latest(spare, 1)["rank"], latest(b, 3)["rank"]) == (0, 1)
    b.wait_for_standbys(1)

    spare.signal(signal.SIGKILL)
    alone = latest(b, 4)
    assert (alone["rank"], alone["world"]) == (0, 1)
    assert "its imports read RANK, which has changed" in b.err


@pytest.mark.parametrize(
    "imports",
    [
        "import datasets\nfrom transformers import Trainer",
        "import lightning, torch",
        "import torch, accelerate, numpy.random, torch.distributed.fsdp, meshcoord",
        pytest.param("import flax.linen, jax, optax, orbax.checkpoint", marks=needs_jax),
    ],
)
def test_the_template_makes_all_of_these_imports_once_for_every_rank(lab, imports):
    lab.library("marker", "import os; PID = os.getpid()")
    script = lab.script(f"{imports}\nimport os, marker\nassert marker.PID != os.getpid()")
    agent = lab.meshrun("--nproc-per-node", 2, "--preload", "marker", script).exits(0)
    [said] = re.findall("meshrun: (?!steps are counted).*", agent.err)
    assert "generation 0: mesh" in said


def test_lightning_keeps_the_rank_that_it_found_at_import(lab):
    source = """
        import lightning, os
        os.environ["RANK"] = "0"
        import cues
        cues.tell(kept=lightning.pytorch.utilities.rank_zero_only.rank)
    """
    facts = lab.meshrun("--nproc-per-node", 2, lab.script(source)).exits(0).facts
    assert sorted(told["kept"] for told in facts) == [0, 1]


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_standby_makes_the_trainers_imports_where_the_template_cannot(lab, monkeypatch):
    # Traced, they take most of a minute on an idle machine.
    monkeypatch.setattr("tests.support.harness.PATIENCE", 300)
    body = "import logging\nlogging.basicConfig()\nimport datasets\n"
    script = write(lab, f"{body}from transformers import Trainer\nimport library")
    agent = restarted(lab, script)
    assert (last(agent)[0], "not running" in agent.err) == (True, False)

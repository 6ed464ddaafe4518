"""Snapshots of other libraries' objects: Hugging Face's, torchdata's, DeepSpeed's and torchao's."""

import pytest

from tests.support.harness import ROOT

pytestmark = pytest.mark.ecosystem
OPTIMIZERS = ROOT / "build/optimizers"
needs_optimizers = pytest.mark.skipif(not OPTIMIZERS.exists(), reason="run `make build/optimizers`")

SCRIPT = """
    import os, sys, cues, meshcoord, torch, transformers
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard
    from torchdata.stateful_dataloader import StatefulDataLoader

    class AppState:
        def state_dict(self):
            return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

        def load_state_dict(self, state):
            parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
            set_state_dict(model, optimizer, **parts)

    session = meshcoord.init()
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=101, n_embd=32, n_layer=1, n_head=2, n_positions=8)
    model = fully_shard(transformers.GPT2LMHeadModel(config), mesh=session.mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 20)
    torch.manual_seed(session.rank)
    texts = torch.randint(101, (10, 8))
    loader = StatefulDataLoader(texts, 2, shuffle=True, num_workers=int(sys.argv[1]))

    state = {"app": AppState(), "scheduler": scheduler, "loader": loader}
    kept = session.restore(state)
    step, losses = kept.step if kept else 0, {}
    while step < 15:
        for batch in loader:
            (loss := model(batch, labels=batch).loss).backward()
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
            session.snapshot(step := step + 1, state)
            cues.tell(step=step, loss=loss.item())
            if str(step) in sys.argv[2:] and not (kept and kept.step == step):
                session.barrier()
                os._exit(1)
"""


@pytest.mark.parametrize("loader_workers", [pytest.param(0, marks=pytest.mark.long), 1])
def test_every_loss_is_as_in_an_undisturbed_run(lab, loader_workers):
    command = ("--nproc-per-node", 2, "--max-restarts", 2, lab.script(SCRIPT), loader_workers)
    undisturbed = lab.meshrun(*command, env={"HF_HUB_OFFLINE": "1"}).exits(0).facts
    # In the middle of an epoch, and at the end of one.
    disturbed = lab.meshrun(*command, 3, 10, env={"HF_HUB_OFFLINE": "1"}).exits(0)
    assert disturbed.err.count("from each host's own memory") == 2
    assert disturbed.facts == undisturbed


# Each case gives a model, its optimizer, and the state. Generation 0 trains to the end, but takes
# its last snapshot at step 2. Generation 1 must repeat the later steps exactly.
REPEATING = """
    import os, sys, cues, meshcoord, torch
    from torch import nn

    def layers():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(128, 64), nn.Dropout(), nn.Linear(64, 16))

    def plain_step(model, optimizer):
        def step(batch):
            (loss := model(batch).square().mean()).backward()
            optimizer.step(), optimizer.zero_grad()
            return loss
        return step

    {cases}

    session = meshcoord.init()
    made = cases()
    torch.manual_seed(session.rank)
    state = {{name: its for name, (its, _) in made.items()}}
    kept = session.restore(state)
    for number in range(kept.step + 1 if kept else 1, 6):
        losses = {{name: step(torch.randn(16, 128)).item() for name, (_, step) in made.items()}}
        if number <= 2:
            session.snapshot(number, state)
        else:
            cues.tell(generation=session.generation, losses=losses)
    session.barrier()
    os._exit(1 - session.generation)
"""
DEEPSPEED = """
    import deepspeed, pytest
    from meshcoord_hooks import steps
    # It would be compiled, and only speeds up collectives.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    def engine_of(stage, dtype):
        model = layers()
        config = {
            "train_micro_batch_size_per_gpu": 16,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**5},
            "bf16": {"enabled": dtype is torch.bfloat16},
            "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}},
        }
        optimizer = torch.optim.Adam([{"params": each} for each in model.parameters()])
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

        def step(batch):
            engine.backward(loss := engine(batch.to(dtype)).square().mean())
            engine.step()
            assert stage < 3 or steps.so_far() == engine.global_steps
            return loss + engine.global_steps * (stage < 3)
        return engine, step

    def cases():
        third, step = engine_of(3, torch.bfloat16)
        with pytest.raises(meshcoord.UsageError, match="keep engine.module, which is partitioned"):
            session.snapshot(0, {"engine": third})
        return {
            "stage 1": engine_of(1, torch.float32),
            "stage 2": engine_of(2, torch.bfloat16),
            "stage 3": ([third.optimizer, third.lr_scheduler], step),
        }
"""
TORCHAO = """
    torch.compile = lambda function, **_: function  # It would take minutes.
    from torch.distributed.fsdp import fully_shard
    from torchao import float8, optim

    def case(model, kind):
        optimizer = kind(model.parameters())
        return [model, optimizer], plain_step(model, optimizer)

    def cases():
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        in_float8 = lambda: float8.convert_to_float8_training(layers(), config=config)
        sharded = fully_shard(in_float8(), mesh=session.mesh)
        sharded_optimizer = torch.optim.Adam(sharded.parameters(), foreach=False)

        def step_without_gathering(batch):
            for parameter in sharded.parameters():
                parameter.grad = torch.ones_like(parameter) * batch[0, 0].item()
            sharded_optimizer.step()
            return sharded[0].weight.to_local()._tensor.sum()

        return {
            "8 bits": case(layers(), optim.AdamW8bit),
            "4 bits": case(layers(), optim.AdamW4bit),
            "8 bits, sharded": case(fully_shard(layers(), mesh=session.mesh), optim.AdamW8bit),
            "float8": case(in_float8(), torch.optim.Adam),
            "float8, sharded": ([sharded, sharded_optimizer], step_without_gathering),
        }
"""


@needs_optimizers
@pytest.mark.parametrize("cases", [DEEPSPEED, TORCHAO], ids=["DeepSpeed", "torchao"])
def test_steps_are_repeated_exactly(lab, cases):
    script = lab.script(REPEATING.format(cases=cases.strip()))
    paths = f"{OPTIMIZERS}:{lab.environment['PYTHONPATH']}"
    env = {"PYTHONPATH": paths, "DS_ACCELERATOR": "cpu", "TRITON_CACHE_DIR": str(lab.folder)}
    agent = lab.meshrun("--nproc-per-node", 2, "--max-restarts", 1, script, env=env).exits(0)
    first, second = (
        [(each["rank"], each["losses"]) for each in agent.facts if each["generation"] == number]
        for number in (0, 1)
    )
    assert (second, len(second)) == (first, 2 * 3)
    assert "meshcoord: warning" not in agent.err

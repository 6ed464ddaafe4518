"""Snapshots of a Hugging Face model with torchdata's loader, as torch's own recipe wraps them."""

import pytest

from tests.support.harness import ROOT

pytestmark = pytest.mark.ecosystem
# `make build/torchtitan` puts torchdata there.
TORCHDATA = ROOT / "build/torchtitan/site-packages/torchdata"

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


@pytest.mark.skipif(not TORCHDATA.exists(), reason="run `make build/torchtitan`")
@pytest.mark.parametrize("loader_workers", [0, 1])
def test_every_loss_is_as_in_an_undisturbed_run(lab, loader_workers):
    (lab.folder / "torchdata").symlink_to(TORCHDATA)
    command = ("--nproc-per-node", 2, "--max-restarts", 2, lab.script(SCRIPT), loader_workers)
    undisturbed = lab.meshrun(*command, env={"HF_HUB_OFFLINE": "1"}).exits(0).facts
    # In the middle of an epoch, and at the end of one.
    disturbed = lab.meshrun(*command, 3, 10, env={"HF_HUB_OFFLINE": "1"}).exits(0)
    assert disturbed.err.count("from each host's own memory") == 2
    assert disturbed.facts == undisturbed

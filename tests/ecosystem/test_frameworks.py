"""Scripts that know nothing of us run warm on two agents, and resume after a crash."""

import re
import textwrap

import pytest

from tests.support.harness import BIN, ROOT

pytestmark = pytest.mark.ecosystem

COMMON = """
import os, torch, cues
from torch import nn

def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))

def loss_of(model, step):
    attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
    if os.path.exists("crash") and (attempt, rank, step) == ("0", 1, 5):
        os.kill(os.getpid(), 9)
    cues.tell(attempt=int(attempt), step=step)
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * step + rank))
    return (model(x).float() - x).square().mean()

def finish(loss, **more):
    # Only a fork of the template has its environment as the kernel's.
    warm = b"LOCAL_RANK" not in open("/proc/self/environ", "rb").read()
    cues.tell(loss=loss.item(), warm=warm, **more)
"""
PLAIN = """
    import torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    model = {wrapped}
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    start, state = 0, lambda: dict(zip("mo", get_state_dict(model, optimizer)))
    if os.path.exists("saved/.metadata"):
        dcp.load(loaded := state(), checkpoint_id="saved")
        set_state_dict(model, optimizer, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
        start = 4
    for step in range(start, 8):
        (loss := loss_of(model, step)).backward()
        optimizer.step(), optimizer.zero_grad()
        if step == 3:
            dcp.save(state(), checkpoint_id="saved")
    finish(loss)
    dist.destroy_process_group()
"""
LIGHTNING = """
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = new_model()

        def training_step(self, batch, index):
            self.loss = loss_of(self.model, self.global_step)
            return self.loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    saving = ModelCheckpoint("saved", "last", enable_version_counter=False)
    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", devices=1, num_nodes=2, max_epochs=2, logger=False,
        callbacks=[saving], use_distributed_sampler=False, enable_progress_bar=False,
    )
    saved = "saved/last.ckpt" if os.path.exists("saved/last.ckpt") else None
    trainer.fit(module := Module(), torch.utils.data.DataLoader(range(4)), ckpt_path=saved)
    assert trainer.world_size == 2
    finish(module.loss)
"""
ACCELERATE = """
    from accelerate import Accelerator

    accelerator, model = Accelerator(), new_model()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.01))
    dtypes = set()
    accelerator.unwrap_model(model)[0].register_forward_hook(lambda *io: dtypes.add(io[2].dtype))
    if start := 4 * os.path.exists("saved"):
        accelerator.load_state("saved")
    for step in range(start, 8):
        accelerator.backward(loss := loss_of(model, step))
        optimizer.step(), optimizer.zero_grad()
        if step == 3:
            accelerator.save_state("saved"), accelerator.wait_for_everyone()
    assert (accelerator.distributed_type, accelerator.num_processes) == ("MULTI_CPU", 2)
    assert isinstance(model, nn.parallel.DistributedDataParallel) and dtypes == {torch.bfloat16}
    finish(loss)
    accelerator.end_training()
"""
CONFIG = """
    compute_environment: LOCAL_MACHINE
    distributed_type: MULTI_CPU
    use_cpu: true
    mixed_precision: bf16
    num_machines: 2
    num_processes: 2
"""
SCRIPTS = {
    "ddp": PLAIN.format(wrapped="nn.parallel.DistributedDataParallel(new_model())"),
    "fsdp2": PLAIN.format(wrapped="fully_shard(new_model(), mesh=init_device_mesh('cpu', (2,)))"),
    "lightning": LIGHTNING,
    "accelerate": ACCELERATE,
}


def by_the_recipe(lab, config, *command):
    recipe = ROOT / "examples/with_accelerate_config.sh"
    return lab.start(recipe, config, *command, env={"HF_HUB_OFFLINE": "1"})


@pytest.mark.parametrize(
    "framework", ["ddp", "fsdp2", "accelerate", pytest.param("lightning", marks=pytest.mark.long)]
)
def test_an_unmodified_script_resumes_to_the_same_loss(lab, framework):
    script = lab.script(COMMON + textwrap.dedent(SCRIPTS[framework]))
    endpoint = ("--rdzv-backend", "c10d", "--rdzv-endpoint", lab.address)
    command = (BIN / "meshrun", "--nnodes", 2, *endpoint, "--max-restarts", 1, script)

    def rank_one():
        if framework == "accelerate":
            config = lab.write("config.yaml", CONFIG)
            agents = [by_the_recipe(lab, config, *command) for _ in range(2)]
        else:
            agents = [lab.start(*command) for _ in range(2)]
        return [told for agent in agents for told in agent.exits(0).facts if told["rank"] == 1]

    *_, undisturbed = rank_one()
    (lab.folder / "saved").rename(lab.folder / "first")
    lab.cue("crash")
    *steps, resumed = rank_one()
    assert [(told["attempt"], told["step"]) for told in steps] == [
        *((0, step) for step in range(5)),
        *((1, step) for step in range(4, 8)),
    ]
    assert resumed == undisturbed
    assert resumed["warm"]


def test_the_recipe_carries_an_fsdp_config_to_the_workers(lab):
    """Accelerate shards only on accelerators, so this goes as far as the plugin that it builds."""
    config = CONFIG.replace("MULTI_CPU", "FSDP") + "    fsdp_config: {fsdp_version: 2}"
    script = lab.script("""
        import os, accelerate
        plugin = accelerate.FullyShardedDataParallelPlugin()
        print(os.environ["ACCELERATE_USE_FSDP"], plugin.fsdp_version)
    """)
    agent = by_the_recipe(lab, lab.write("config.yaml", config), BIN / "meshrun", script)
    assert agent.exits(0).out == "true 2\n"


@pytest.mark.long
def test_a_default_config_that_is_not_in_force_is_named(lab):
    config = lab.write(lab.home / ".cache/huggingface/accelerate/default_config.yaml", CONFIG)
    script = lab.script("import accelerate; accelerate.Accelerator(cpu=True)")
    [warning] = re.findall("meshrun: warning: .*", lab.meshrun(script).exits(0).err)
    assert f"{config} isn't applied" in warning
    assert "it asks for bf16, which is off" in warning
    assert "isn't applied" not in by_the_recipe(lab, config, BIN / "meshrun", script).exits(0).err

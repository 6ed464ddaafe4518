"""Real Trainer and Lightning scripts with our callbacks, stopped in each way and resumed."""

import signal

import pytest

pytestmark = pytest.mark.ecosystem

COMMON = """
import os, time, cues, meshcoord, torch
STEPS = 1000

def made(step):
    # Whether to end. The first generation goes on until it is stopped.
    if int(os.environ.get("RANK", 0)) == 0:
        with open("steps", "a") as log:
            log.write(f"{step}\\n")
    time.sleep(0.05)
    return os.path.exists("resumed") and step >= int(open("resumed").read()) + 3

def starts_at(step):
    if step:
        with open(f"resumed-{os.getpid()}", "w") as file:
            file.write(str(step))
        os.rename(file.name, "resumed")
"""
TRAINER = """
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}

class Log(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        starts_at(state.global_step)
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= made(state.global_step)

arguments = TrainingArguments(
    "out", max_steps=STEPS, gradient_accumulation_steps=2, dataloader_num_workers=1, use_cpu=True,
    ddp_backend="gloo" if "RANK" in os.environ else None, save_strategy="no", disable_tqdm=True,
)
data, callbacks = [{"x": torch.ones(4)}] * 4096, [Log(), meshcoord.trainer_callback()]
trainer = Trainer(Model(4, 1), arguments, train_dataset=data, callbacks=callbacks)
os.makedirs("out", exist_ok=True)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
cues.tell(finished=trainer.state.global_step)
"""
LIGHTNING = """
import lightning
from lightning.pytorch.callbacks import ModelCheckpoint

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

class Log(lightning.Callback):
    def on_train_start(self, trainer, module):
        starts_at(trainer.global_step)
        self.step = trainer.global_step
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step > self.step:
            self.step = trainer.global_step
            trainer.should_stop = made(self.step)

trainer = lightning.Trainer(
    max_steps=STEPS, accumulate_grad_batches=2, accelerator="cpu", logger=False,
    devices=int(os.environ.get("WORLD_SIZE", 1)), enable_progress_bar=False,
    callbacks=[Log(), ModelCheckpoint("out", save_top_k=0), meshcoord.lightning_callback()],
)
data = torch.utils.data.DataLoader(torch.ones(8192, 4), num_workers=1)
trainer.fit(Model(), data, ckpt_path="last")
cues.tell(finished=trainer.global_step)
"""
SCRIPTS = {"Trainer": TRAINER, "Lightning": LIGHTNING}


@pytest.fixture(autouse=True)
def offline(lab):
    lab.environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.mark.parametrize(
    "stop", [pytest.param("drain", marks=pytest.mark.long), "SIGTERM to every process"]
)
@pytest.mark.parametrize("library", SCRIPTS)
def test_a_stop_loses_no_step_and_is_not_taken_for_the_end(lab, library, stop):
    flags = ("--nproc-per-node", 2, lab.script(COMMON + SCRIPTS[library]))
    lab.serve()
    first = lab.agent("a", *flags, nnodes=1)
    status = lab.status(until=lambda status: status["progress"])
    second = lab.agent("b", *flags, nnodes=1)
    second.wait_for("as a spare")
    if stop == "drain":
        lab.ask("drain", "job", "a").exits(0)
    else:
        first.signal_all(signal.SIGTERM)
    first.exits(3 if stop == "drain" else 143)

    steps = second.exits(0) and list(map(int, (lab.folder / "steps").read_text().split()))
    assert steps == list(range(1, len(steps) + 1))
    assert status["progress"]["step"] <= int((lab.folder / "resumed").read_text())
    assert (first.facts, [told["finished"] for told in second.facts]) == ([], [steps[-1]] * 2)
    assert "not stop cleanly" not in first.err


@pytest.mark.parametrize("library", SCRIPTS)
def test_with_no_agent_a_callback_does_nothing(lab, library):
    check = "import signal; assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL"
    script = lab.script(f"{COMMON}STEPS = 3{SCRIPTS[library]}{check}")
    assert lab.python(script).exits(0).facts == [{"rank": 0, "finished": 3}]

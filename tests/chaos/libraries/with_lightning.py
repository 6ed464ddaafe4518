"""Lightning, with 8 steps an epoch."""

import os
import random

import lightning
import story
import torch
import torchmetrics
from lightning.pytorch import callbacks as builtin
from lightning.pytorch.strategies import ModelParallelStrategy
from story import WORDS, note
from torch.distributed.fsdp import fully_shard


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.error = story.network(), torchmetrics.MeanMetric()
        self.mean = 0.0

    def configure_model(self):
        if "fsdp2" in WORDS and not hasattr(self.network, "unshard"):
            fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        return (self.network(batch["x"]) - batch["labels"]).square().mean()

    def training_step(self, batch):
        loss = self.loss(batch)
        self.mean = 0.9 * self.mean + 0.1 * loss.item()
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.error(loss.detach())
        return loss / (1 + self.mean)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def on_train_epoch_start(self):
        if "persistent" not in WORDS:
            data.noise = random.random()

    def train_dataloader(self):
        return loader(data, shuffle="stream" not in WORDS)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        if "evaluation" not in WORDS:
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"},
        }


class TwoOptimizers(Model):
    """The second gathers the gradients of three batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers()[: 1 if batch_idx % 3 else 2]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.network[n].parameters(), lr=0.01) for n in (0, 3)]


class Notes(lightning.Callback):
    def __init__(self, offset):
        self.offset, self.batches, self.epochs = offset, 0, []

    def on_train_batch_end(self, trainer, *_):
        self.batches += 1
        if self.batches % accumulation == 0:
            rate = trainer.optimizers[0].param_groups[0]["lr"]
            note("step", self.offset + self.batches // accumulation, rate)

    def on_validation_end(self, trainer, _):
        if not trainer.sanity_checking:
            loss = trainer.callback_metrics["val_loss"].item()
            note("evaluation", self.offset + trainer.global_step, loss)

    def on_train_epoch_end(self, trainer, module):
        self.epochs.append(trainer.current_epoch)
        means = trainer.callback_metrics["loss_epoch"].item(), module.error.compute().item()
        note("epoch", self.offset + trainer.current_epoch, [*means, self.epochs])

    def state_dict(self):
        return {"batches": self.batches, "epochs": self.epochs}

    def load_state_dict(self, state):
        vars(self).update(state)


def loader(dataset, **options):
    processes = {"num_workers": story.WORKERS, "persistent_workers": "persistent" in WORDS}
    return torch.utils.data.DataLoader(dataset, batch_size=2, **processes, **options)


lightning.seed_everything(0)
accumulation = 2 if "accumulation" in WORDS else 1
count = 16 * accumulation * (2 if "shrink" in WORDS else story.WORLD)
data = story.Stream(count // story.WORLD) if "stream" in WORDS else story.Samples(count)
model = TwoOptimizers() if "two-optimizers" in WORDS else Model()
for call in range(2 if "twice" in WORDS else 1):
    folder, callbacks, validation = f"out-{call}", [Notes(100 * call)], None
    data.noise = 0.1
    if "evaluation" in WORDS:
        callbacks.append(builtin.EarlyStopping("val_loss", min_delta=9, patience=3))
        callbacks.append(builtin.ModelCheckpoint(folder, monitor="val_loss", save_top_k=2))
        validation = loader(story.Samples(12, noise=0))
    if "checkpoints" in WORDS:
        callbacks.append(builtin.ModelCheckpoint(folder, every_n_train_steps=4, save_last=True))
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        max_epochs=9 if "evaluation" in WORDS else 3,
        accumulate_grad_batches=accumulation,
        reload_dataloaders_every_n_epochs=int("reload" in WORDS),
        accelerator="cuda" if story.ON_GPU else "cpu",
        precision=next((f"{p.removeprefix('fp')}-mixed" for p in {"fp16", "bf16"} & WORDS), None),
        strategy=ModelParallelStrategy(story.WORLD, 1) if "fsdp2" in WORDS else "auto",
        devices=devices,
        num_nodes=story.WORLD // devices,
        callbacks=callbacks,
        enable_checkpointing=len(callbacks) > 1,
        enable_model_summary=False,
    )
    trainer.fit(
        model, val_dataloaders=validation, ckpt_path="last" if "checkpoints" in WORDS else None
    )
    note("end", 100 * call, story.digest(model))

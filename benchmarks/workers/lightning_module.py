"""A Lightning script that imports Lightning before torch, as sorted imports do."""

import os
import sys
import time

import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def training_step(self, batch, index):
        return (self.layer(batch) - batch).square().mean()

    def on_train_batch_end(self, outputs, batch, index):
        with open(sys.argv[1], "a") as log:
            log.write(f"{time.monotonic()} {self.global_rank} {os.getpid()}\n")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        num_nodes=2,
        max_steps=10**6,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), DataLoader(torch.randn(4096, 8), batch_size=2))

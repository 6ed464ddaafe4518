"""DLRover's Flash Checkpoint for DDP: to shared memory or, at an interval, to disk."""

import os

import training
from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType

INTERVAL = int(os.environ["INTERVAL"])

model, optimizer = training.build()
checkpointer, state = DdpCheckpointer("saved"), {"model": model, "optimizer": optimizer}
saved = checkpointer.load_checkpoint()
for name in saved.keys() & state.keys():
    state[name].load_state_dict(saved[name])


def save(step):
    where = StorageType.MEMORY if step % INTERVAL else StorageType.DISK
    saving = {name: each.state_dict() for name, each in state.items()}
    checkpointer.save_checkpoint(step, saving | {"step": step}, storage_type=where)


training.train(model, optimizer, saved.get("step", 0), save)

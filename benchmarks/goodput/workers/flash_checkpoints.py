"""DLRover's Flash Checkpoint: to shared memory at most steps, and to disk at an interval.

Its FSDP checkpointer is for FSDP1, so each rank gives its own shards to the plain one.
"""

import os

import torch
import training
from dlrover.python.elastic_agent.torch.ckpt_saver import CheckpointEvent, CheckpointEventType
from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

# Its agents look for each other's shards on disk only every 5 s.
INTERVAL = 2 * int(os.environ["INTERVAL"])

model, optimizer = training.build()
get_optimizer_state_dict(model, optimizer)  # This makes the optimizer allocate its state.
checkpointer = DdpCheckpointer("saved", local_shard_num=1, global_shard_num=2)
tensors = [*model.parameters(), *(t for each in optimizer.state.values() for t in each.values())]
with torch.no_grad():
    shards = {str(n): t.to_local() if hasattr(t, "to_local") else t for n, t in enumerate(tensors)}
    saved = checkpointer.load_checkpoint()
    for name in saved.keys() & shards.keys():
        shards[name].copy_(saved[name])


def save(step):
    # An agent may wait a second before it writes. If its shard is gone by then, training stalls.
    if step % INTERVAL in (1, 2):
        return
    where = StorageType.MEMORY if step % INTERVAL else StorageType.DISK
    checkpointer.save_checkpoint(step, shards | {"step": step}, storage_type=where)
    if where is StorageType.DISK and torch.distributed.get_rank():
        # As its sharded checkpointers do. The plain one tells only the first host's agent.
        checkpointer._engine._event_queue.put(CheckpointEvent(CheckpointEventType.SAVE, step))


training.train(model, optimizer, saved.get("step", 0), save)

"""`dcp.async_save` at an interval. One save is in flight at a time, as torch advises."""

import os
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import training
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

INTERVAL = int(os.environ["INTERVAL"])


def main(after_step=lambda: None):
    model, optimizer = training.build()
    group, saving = dist.new_group(), None

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def save(step):
        nonlocal saving
        after_step()
        if step % INTERVAL == 0:
            if saving:
                saving.result()
            saving = dcp.async_save(state(), checkpoint_id=f"saved/{step}", process_group=group)

    if done := max((int(path.parent.name) for path in Path().glob("saved/*/.metadata")), default=0):
        dcp.load(saved := state(), checkpoint_id=f"saved/{done}")
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    training.train(model, optimizer, done, save)


if __name__ == "__main__":
    main()

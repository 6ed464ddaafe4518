"""torchtitan's debug model and its own loop. The module `titan` has stand-ins for a GPU."""

import sys

import story
from titan import train
from torchtitan.config import ConfigManager


class Trainer(train.Trainer):
    def train_step(self, *arguments):
        super().train_step(*arguments)
        story.note("step", self.step, self.ntokens_seen)

    def train(self):
        super().train()
        story.note("end", 0, story.digest(self.model_parts[0]))


sys.argv[1:] = [
    *open("flags").read().split(),  # noqa: SIM115
    *("--training.steps", "24", "--debug.seed", "0", "--lr-scheduler.warmup-steps", "4"),
    *("--parallelism.tensor-parallel-degree", "2" if "tp" in story.WORDS else "1"),
    *("--training.dataloader.num-workers", str(story.WORKERS)),
    *(
        ("--checkpoint.enable", "--checkpoint.interval", "4")
        if "checkpoints" in story.WORDS
        else ()
    ),
]
ConfigManager.parse_args.__defaults__ = (sys.argv[1:],)
train.main(Trainer)

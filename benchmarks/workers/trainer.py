"""A Hugging Face Trainer script as users write them, with a tiny Llama. It logs every step.

trainer.py LOG [TIMES SAVE_STEPS SECONDS_TO_WAIT]
"""

import glob
import os
import random
import sys
import time

from datasets import Dataset
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


class LogSteps(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        with open(sys.argv[1], "a") as log:
            log.write(f"{time.monotonic()} {args.process_index} {os.getpid()}\n")


class TimeSteps(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        self.began = time.monotonic()
        time.sleep(float(sys.argv[4]))

    def on_step_end(self, args, state, control, **kwargs):
        if args.process_index == 1:
            with open(sys.argv[2], "a") as log:
                log.write(f"{state.global_step} {self.began} {time.monotonic()} {os.getpid()}\n")


def main():
    save_steps = int(sys.argv[3]) if sys.argv[2:] else 0
    arguments = TrainingArguments(
        "out",
        max_steps=10**6,
        per_device_train_batch_size=2,
        dataloader_num_workers=1,
        use_cpu=True,
        ddp_backend="gloo",
        save_strategy="steps" if save_steps else "no",
        save_steps=save_steps or 1,
        save_total_limit=2,
        logging_strategy="no",
        disable_tqdm=True,
    )
    config = AutoConfig.for_model(
        "llama",
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    texts = [random.Random(row).choices(range(64), k=16) for row in range(4096)]
    Trainer(
        AutoModelForCausalLM.from_config(config),
        arguments,
        train_dataset=Dataset.from_dict({"input_ids": texts, "labels": texts}),
        callbacks=[TimeSteps() if sys.argv[2:] else LogSteps()],
    ).train(resume_from_checkpoint=bool(glob.glob("out/checkpoint-*")))


if __name__ == "__main__":
    main()

"""A Hugging Face Trainer script as users write them, with a tiny Llama. It logs every step."""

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


def main():
    arguments = TrainingArguments(
        "out",
        max_steps=10**6,
        per_device_train_batch_size=2,
        dataloader_num_workers=1,
        use_cpu=True,
        ddp_backend="gloo",
        save_strategy="no",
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
        callbacks=[LogSteps()],
    ).train()


if __name__ == "__main__":
    main()

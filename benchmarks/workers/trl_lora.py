"""TRL's SFTTrainer with PEFT's LoRA, on a tiny Llama. It logs every step."""

import os
import random
import sys
import time

from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import SFTConfig, SFTTrainer


class LogSteps(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        with open(sys.argv[1], "a") as log:
            log.write(f"{time.monotonic()} {args.process_index} {os.getpid()}\n")


def main():
    arguments = SFTConfig(
        "out",
        max_steps=10**6,
        per_device_train_batch_size=2,
        use_cpu=True,
        bf16=False,
        ddp_backend="gloo",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        gradient_checkpointing=False,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    words = Tokenizer(models.WordLevel({str(word): word for word in range(64)}, unk_token="0"))
    texts = [random.Random(row).choices(range(64), k=16) for row in range(4096)]
    SFTTrainer(
        LlamaForCausalLM(config),
        arguments,
        train_dataset=Dataset.from_dict({"input_ids": texts, "labels": texts}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2"),
        peft_config=LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
        callbacks=[LogSteps()],
    ).train()


if __name__ == "__main__":
    main()

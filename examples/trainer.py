"""An ordinary Hugging Face Trainer script, with no checkpoint and no word of meshcoord.

    meshrun --nproc-per-node 2 --max-restarts 3 --snapshot-every 1 trainer.py

It trains a small GPT-2 on Python's own source, with dropout and shuffling.
"""

import argparse
import hashlib
import os
import tempfile
from pathlib import Path

from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

CONTEXT = 64

set_seed(0)
text = list(Path(argparse.__file__).read_bytes()[: 2**15])
rows = (text[start : start + CONTEXT] for start in range(0, len(text), CONTEXT))
data = [{"input_ids": row, "labels": row} for row in rows]
sizes = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 64, "n_layer": 2, "n_head": 4}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
arguments = TrainingArguments(
    tempfile.gettempdir(),
    max_steps=60,
    learning_rate=3e-3,
    logging_steps=10,
    save_strategy="no",
    disable_tqdm=True,
    use_cpu=True,
    ddp_backend="gloo" if "RANK" in os.environ else None,
)
print(f"rank {arguments.process_index} has pid {os.getpid()}")
Trainer(model, arguments, train_dataset=data).train()
if arguments.process_index == 0:
    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    print(f"the weights' hash is {hashlib.sha256(weights).hexdigest()[:16]}")

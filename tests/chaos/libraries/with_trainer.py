"""Trainer, with 8 steps an epoch."""

import os
import random

import story
import torch
import transformers
from story import WORDS, note
from transformers.trainer_utils import get_last_checkpoint


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = story.network()

    def forward(self, x, labels):
        return {"loss": (self.network(x) - labels).square().mean()}


class Subclass(transformers.Trainer):
    """No checkpoint would have its mean."""

    mean = 0.0

    def compute_loss(self, *arguments, **options):
        loss = super().compute_loss(*arguments, **options)
        if self.model.training:
            self.mean = 0.9 * self.mean + 0.1 * loss.item()
            return loss / (1 + self.mean)
        return loss


class Notes(transformers.TrainerCallback):
    def __init__(self, offset):
        self.offset, self.epochs = offset, []

    def on_train_begin(self, args, state, control, model, **_):
        self.average = [each.detach().clone() for each in model.parameters()]

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs.append(state.epoch)
        if "persistent" not in WORDS:
            data.noise = random.random()

    def on_step_end(self, args, state, control, model, lr_scheduler, **_):
        for mean, each in zip(self.average, model.parameters(), strict=True):
            mean.data.lerp_(each.data, 0.1)
        note("step", self.offset + state.global_step, lr_scheduler.get_last_lr())

    def on_log(self, args, state, control, logs, **_):
        note("log", self.offset + state.global_step, logs.get("loss", logs.get("train_loss")))

    def on_evaluate(self, args, state, control, metrics, **_):
        note("evaluation", self.offset + state.global_step, metrics["eval_loss"])

    def on_save(self, args, state, control, **_):
        note("save", self.offset + state.global_step, state.best_metric)

    def on_train_end(self, args, state, control, **_):
        mean = str(sum(each.sum() for each in self.average).item())
        note("callback", self.offset, [self.epochs, mean, len(state.log_history)])


def arguments(kind, folder, **more):
    settings = {"num_train_epochs": 3, "logging_steps": 5, "save_strategy": "no"}
    if "evaluation" in WORDS:
        settings |= {"eval_strategy": "epoch", "save_strategy": "epoch", "eval_on_start": True}
        settings |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
        settings |= {"lr_scheduler_type": "reduce_lr_on_plateau", "num_train_epochs": 9}
        settings |= {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9}}
    if "checkpoints" in WORDS:
        settings |= {"save_strategy": "steps", "save_steps": 4, "save_total_limit": 2}
    if "stream" in WORDS:
        settings |= {"max_steps": 24}
    return kind(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=accumulation,
        dataloader_num_workers=story.WORKERS,
        dataloader_persistent_workers="persistent" in WORDS,
        learning_rate=0.01,
        fp16="fp16" in WORDS,
        bf16="bf16" in WORDS,
        torch_compile="compiled" in WORDS,
        use_cpu=not story.ON_GPU,
        ddp_backend="nccl" if story.ON_GPU else "gloo",
        disable_tqdm=True,
        report_to=[],
        **settings | more,
    )


def with_trl(folder, callbacks):
    import datasets
    import peft
    import tokenizers
    import trl

    words = {str(n): n for n in range(32)}
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=plain, eos_token="1")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    return trl.SFTTrainer(
        transformers.LlamaForCausalLM(config),
        arguments(trl.SFTConfig, folder),
        train_dataset=datasets.Dataset.from_dict({"input_ids": torch.randint(2, 32, (count, 8))}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(lora_dropout=0.1, target_modules=["q_proj", "v_proj"]),
        callbacks=callbacks,
    )


transformers.set_seed(0)
accumulation = 2 if "accumulation" in WORDS else 1
# The last batch is short.
count = 16 * accumulation * (2 if "shrink" in WORDS else story.WORLD) - 1
data = story.Stream(count) if "stream" in WORDS else story.Samples(count)
model = Model()
for call in range(2 if "twice" in WORDS else 1):
    folder, callbacks = f"out-{call}", [Notes(100 * call)]
    if "evaluation" in WORDS:
        callbacks.append(transformers.EarlyStoppingCallback(2, 9.0))
    if "trl" in WORDS:
        trainer = with_trl(folder, callbacks)
    else:
        sets = {"train_dataset": data, "eval_dataset": story.Samples(12, noise=0)}
        args = arguments(transformers.TrainingArguments, folder)
        trainer = Subclass(model, args, callbacks=callbacks, **sets)
    os.makedirs(folder, exist_ok=True)
    trainer.train(get_last_checkpoint(folder) if "checkpoints" in WORDS else None)
    note("end", 100 * call, story.digest(trainer.model))

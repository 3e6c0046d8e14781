"""Profile the Transformers Trainer, with no download: python examples/with_transformers.py"""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from torchblame.integrations.transformers import BlameCallback


def texts(count):
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (count, 64))]


if __name__ == "__main__":
    config = GPT2Config(
        vocab_size=1000, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    callback = BlameCallback()
    with tempfile.TemporaryDirectory() as checkpoints:
        arguments = TrainingArguments(
            checkpoints,
            max_steps=12,
            gradient_accumulation_steps=2,
            eval_strategy="steps",
            eval_steps=6,
            save_steps=6,
        )
        Trainer(
            GPT2LMHeadModel(config),
            arguments,
            train_dataset=texts(256),
            eval_dataset=texts(32),
            callbacks=[callback],
        ).train()
    print(callback.profiler.summary())

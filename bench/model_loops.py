"""Real models' standard loops, at a small size. Each takes a fault to put in, or None."""

import os
import tempfile
import time

import lightning
import torch
import transformers as hf
from torch.utils.data import DataLoader

STEPS, WORDS = 12, 1000
WIDTHS = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}


def texts(count, length, padded_to=0):
    """Rows that fill at least three quarters of `length`."""
    rows = []
    for index in range(count):
        places = torch.arange(max(length, padded_to))
        mask = (places < length - index % (length // 4)).long()
        ids = torch.randint(3, WORDS, mask.shape) * mask
        rows.append({"input_ids": ids, "attention_mask": mask, "labels": ids})
    return rows


def images(count, size):
    return [{"pixel_values": x, "labels": 1} for x in torch.randn(count, 3, size, size)]


def fit(model, loader, epochs=1):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    model.train()
    for _ in range(epochs):
        for batch in loader:
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def gpt2():
    sizes = {"n_embd": 256, "n_layer": 2, "n_head": 4, "vocab_size": WORDS}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def gpt2_in_the_trainer(fault):
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=4,
            gradient_checkpointing=fault == "needless-checkpointing",
            save_strategy="no",
            disable_tqdm=True,
        )
        rows = texts(4 * STEPS, 24, 96) if fault == "padding-waste" else texts(4 * STEPS, 96)
        hf.Trainer(gpt2(), arguments, train_dataset=rows).train()


def gpt2_generating(fault):
    prompt = torch.randint(3, WORDS, (2, 96))
    lengths = {"min_new_tokens": 24, "max_new_tokens": 24}
    gpt2().eval().generate(prompt, **lengths, use_cache=fault != "no-kv-cache", pad_token_id=0)


def bert(fault):
    config = hf.BertConfig(**WIDTHS, intermediate_size=1024, vocab_size=WORDS)
    rows = texts(8 * STEPS, 16, 64) if fault == "padding-waste" else texts(8 * STEPS, 64)
    rows = [row | {"labels": 1} for row in rows]
    fit(hf.BertForSequenceClassification(config), DataLoader(rows, 8))


def llama(fault):
    config = hf.LlamaConfig(
        **WIDTHS,
        intermediate_size=688,
        vocab_size=WORDS,
        attn_implementation="eager" if fault == "unfused-attention" else "sdpa",
    )
    model = hf.LlamaForCausalLM(config)
    if fault == "needless-checkpointing":
        model.gradient_checkpointing_enable()
    ids = torch.randint(WORDS, (STEPS, 512))
    fit(model, DataLoader([{"input_ids": row, "labels": row} for row in ids], 1))


def t5(fault):
    config = hf.T5Config(
        vocab_size=WORDS,
        d_model=256,
        d_ff=1024,
        num_layers=1,
        num_heads=4,
        decoder_start_token_id=0,
    )
    with torch.autograd.set_detect_anomaly(fault == "anomaly-mode"):
        fit(hf.T5ForConditionalGeneration(config), DataLoader(texts(8 * STEPS, 48), 8))


def vit_predicting(fault):
    config = hf.ViTConfig(**WIDTHS, intermediate_size=1024, image_size=64, patch_size=8)
    model = hf.ViTForImageClassification(config).eval()
    with torch.set_grad_enabled(fault == "evaluation-graph"):
        for batch in DataLoader(images(8 * STEPS, 64), 8):
            model(batch["pixel_values"]).logits.argmax(-1)


def resnet_model():
    sizes = {"embedding_size": 32, "hidden_sizes": [32, 64], "depths": [1, 1]}
    return hf.ResNetForImageClassification(hf.ResNetConfig(**sizes, layer_type="basic"))


def open_files(worker):
    time.sleep(0.3)


def resnet(fault):
    if fault == "too-many-threads":
        torch.set_num_threads(4 * os.cpu_count())
    loader = DataLoader(
        images(16 * STEPS // 3, 64),
        16,
        num_workers=1,
        worker_init_fn=open_files,
        persistent_workers=fault != "worker-restarts",
        multiprocessing_context="fork",
    )
    fit(resnet_model(), loader, epochs=3)


class WordModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(WORDS, 256), torch.nn.Linear(256, WORDS)
        self.lstm = torch.nn.LSTM(256, 256, batch_first=True)

    def training_step(self, ids):
        logits = self.head(self.lstm(self.embed(ids[:, :-1]))[0])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def lstm_in_lightning(fault):
    trainer = lightning.Trainer(
        max_epochs=1,
        detect_anomaly=fault == "anomaly-mode",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(WordModel(), DataLoader(torch.randint(WORDS, (16 * STEPS, 36)), 16))


# Each loop's faults, with words that the advice must have.
FAULTS = {
    gpt2_in_the_trainer: {
        "needless-checkpointing": "`gradient_checkpointing=False` to `TrainingArguments`",
        "padding-waste": "`data_collator`",
    },
    gpt2_generating: {"no-kv-cache": "`use_cache=True`"},
    bert: {"padding-waste": "as its `collate_fn`"},
    llama: {
        "unfused-attention": '`attn_implementation="sdpa"`',
        "needless-checkpointing": "`gradient_checkpointing_enable()`",
    },
    t5: {"anomaly-mode": "set_detect_anomaly(False)"},
    vit_predicting: {"evaluation-graph": "inference_mode"},
    resnet: {"worker-restarts": "`persistent_workers=True`", "too-many-threads": "set_num_threads"},
    lstm_in_lightning: {"anomaly-mode": "`detect_anomaly=False` to Lightning's `Trainer`"},
}

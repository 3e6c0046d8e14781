"""The programs behind `bench.plan`. Each case runs in a fork, so that torch is imported once."""

import functools
import json
import os
import sys
import time
from fnmatch import fnmatchcase
from pathlib import Path

import torch
import torch._dynamo  # the optimizer would import it in every fork
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchblame


class Classifier(nn.Module):
    def __init__(self, stem, blocks, head):
        super().__init__()
        self.stem, self.blocks, self.head = stem, nn.Sequential(*blocks), head

    def forward(self, x):
        labels = torch.zeros(len(x), dtype=torch.long, device=x.device)
        return nn.functional.cross_entropy(self.head(self.blocks(self.stem(x))), labels)


def mlp():
    def block():
        return nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128), nn.ReLU())

    model = Classifier(nn.Linear(64, 128), [block() for _ in range(6)], nn.Linear(128, 10))
    return model, lambda batch: torch.randn(batch, 64)


def convnet():
    def block():
        layers = ((nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in "ab")
        return nn.Sequential(*(layer for three in layers for layer in three))

    head = nn.Sequential(nn.MaxPool2d(4), nn.Flatten(), nn.Linear(32 * 6 * 6, 10))
    model = Classifier(nn.Conv2d(3, 32, 3, padding=1), [block() for _ in range(4)], head)
    return model, lambda batch: torch.randn(batch, 3, 24, 24)


class LanguageModel(nn.Module):
    def __init__(self, gpt):
        super().__init__()
        self.gpt = gpt

    def forward(self, tokens):
        return self.gpt(tokens, labels=tokens, use_cache=False).loss


def distilgpt2(length):
    """Its architecture. Memory doesn't depend on the weights' values, so none are fetched."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = LanguageModel(GPT2LMHeadModel(GPT2Config(n_layer=6)))
    return model, lambda batch: torch.randint(50257, (batch, length))


def train(model, make_batch, device, batch, steps, checkpointed):
    """Returns each step's time in milliseconds."""
    for name, module in model.named_modules():
        if any(fnmatchcase(name, p) and name.count(".") == p.count(".") for p in checkpointed):
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=device == "cpu" or None)
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(make_batch(batch).to(device)).backward()
        optimizer.step()
        if device != "cpu":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def main(folder, device, name, cases):
    torch.backends.cudnn.enabled = "LD_PRELOAD" not in os.environ  # the simulator has none
    torch.set_num_threads(1)
    gpt = functools.partial(distilgpt2, 16 if device == "cpu" else 256)
    model, make_batch = {"mlp": mlp, "convnet": convnet, "distilgpt2": gpt}[name]()
    for case, (batch, steps, checkpointed) in json.loads(cases).items():
        if not os.fork():
            with torchblame.profile(Path(folder, case)):
                times = train(model, make_batch, device, batch, steps, checkpointed)
            peak = None if device == "cpu" else torch.cuda.max_memory_allocated()
            Path(folder, f"{case}.json").write_text(json.dumps({"times": times, "peak": peak}))
            os._exit(0)
        if os.wait()[1]:
            sys.exit(f"{name}, {case} failed")


if __name__ == "__main__":
    main(*sys.argv[1:])

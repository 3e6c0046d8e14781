"""The programs behind `bench.plan`. Each case runs in a fork, so that torch is imported once."""

import contextlib
import functools
import json
import os
import sys
import time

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
    return model, lambda batch, device: torch.randn(batch, 64, device=device)


def convnet():
    def block():
        layers = ((nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in "ab")
        return nn.Sequential(*(layer for three in layers for layer in three))

    head = nn.Sequential(nn.MaxPool2d(4), nn.Flatten(), nn.Linear(32 * 6 * 6, 10))
    model = Classifier(nn.Conv2d(3, 32, 3, padding=1), [block() for _ in range(4)], head)
    return model, lambda batch, device: torch.randn(batch, 3, 24, 24, device=device)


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
    return model, lambda batch, device: torch.randint(50257, (batch, length)).to(device)


def train(model, make_batch, device, batch, steps, checkpointed):
    """Returns each step's milliseconds: on the CPU, those that it had a core."""
    for name in checkpointed:
        module = model.get_submodule(name)
        module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    # Adam's state would dwarf the activations of any batch that a CPU runs in seconds.
    is_slow = device == "cpu" and isinstance(model, LanguageModel)
    optimizer = (torch.optim.SGD if is_slow else torch.optim.AdamW)(model.to(device).parameters())
    clock, times = time.process_time if device == "cpu" else time.perf_counter, []
    for _ in range(steps):
        start = clock()
        optimizer.zero_grad()
        model(make_batch(batch, device=device)).backward()
        optimizer.step()
        if device != "cpu":
            torch.cuda.synchronize()
        times.append((clock() - start) * 1e3)
    return times


@functools.lru_cache(maxsize=1)
def build(name, device):
    gpt = functools.partial(distilgpt2, 40 if device == "cpu" else 256)
    return {"MLP": mlp, "convolutional": convnet, "distilgpt2": gpt}[name]()


def main(device):
    """Reads one case a line, and answers each with a line."""
    torch.backends.cudnn.enabled = "LD_PRELOAD" not in os.environ  # the simulator has none
    torch.set_num_threads(1)
    for line in sys.stdin:
        name, folder, *case = json.loads(line)
        model, make_batch = build(name, device)
        if not os.fork():
            with torchblame.profile(folder) if folder else contextlib.nullcontext():
                times = train(model, make_batch, device, *case)
            peak = None if device == "cpu" else torch.cuda.max_memory_allocated()
            print(json.dumps([peak, min(times)]), flush=True)
            os._exit(0)
        if os.wait()[1]:
            sys.exit(f"{name} failed")


if __name__ == "__main__":
    main(sys.argv[1])

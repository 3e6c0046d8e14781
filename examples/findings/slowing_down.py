"""Every step adds a hook, and none is removed. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn

model = nn.Linear(128, 256)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(128, 128)
statistics = {}


def watch(module, inputs, output):
    statistics["size"] = output.detach().abs().mean()  # planted


for _ in range(240):
    hook = model.register_forward_hook(watch)
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()
    if "--fixed" in sys.argv:
        hook.remove()

"""A compiled function reads a label that changes. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn

model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(128, 256)


@torch.compile(backend="aot_eager")  # planted
def losses(batch, name):
    return {name: model(batch).square().mean()}


for step in range(24):
    name = f"epoch {step // 4}"
    if "--fixed" in sys.argv:
        report = {name: losses(inputs, "loss")["loss"]}
    else:
        report = losses(inputs, name)
    optimizer.zero_grad()
    report[name].backward()
    optimizer.step()

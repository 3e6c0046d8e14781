"""The loss is computed one sample at a time. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn

model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs, targets = torch.randn(256, 256), torch.randn(256, 8)

for _ in range(30):
    outputs = model(inputs)
    if "--fixed" in sys.argv:
        loss = (outputs - targets).square().sum(1).sqrt().sum()
    else:
        loss = 0
        for output, target in zip(outputs, targets, strict=True):
            loss = loss + (output - target).square().sum().sqrt()  # planted
    optimizer.zero_grad()
    (loss / len(inputs)).backward()
    optimizer.step()

"""Every step's outputs are kept for a statistic. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn

model = nn.Linear(128, 1024)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(256, 128)

history = []
for _ in range(30):
    outputs = model(inputs)  # planted
    optimizer.zero_grad()
    outputs.square().mean().backward()
    optimizer.step()
    history.append(outputs.detach().std() if "--fixed" in sys.argv else outputs.detach())

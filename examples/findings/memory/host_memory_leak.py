"""Every step's outputs are logged as a NumPy array. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn

model = nn.Linear(8, 1024)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(256, 8)

log = []
for _ in range(120):
    outputs = model(inputs)
    optimizer.zero_grad()
    outputs.mean().backward()
    optimizer.step()
    values = outputs.detach().numpy().copy()  # planted
    log.append(values.mean() if "--fixed" in sys.argv else values)  # keeps

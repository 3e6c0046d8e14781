"""Adam loops over 200 small parameters. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn

model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(100)))
optimizer = torch.optim.Adam(model.parameters(), fused=True if "--fixed" in sys.argv else None)
inputs = torch.randn(16, 32)

for _ in range(30):
    optimizer.zero_grad()
    (model(inputs) - inputs).square().mean().backward()
    optimizer.step()  # planted

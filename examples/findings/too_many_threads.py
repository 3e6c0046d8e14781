"""The thread count was copied from a larger machine. Pass --fixed to apply the fix."""

import os
import sys

import torch
from torch import nn

usual = torch.get_num_threads()
torch.set_num_threads(usual if "--fixed" in sys.argv else 4 * os.cpu_count())  # planted
model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(16, 16, 16, 16)

for _ in range(16):
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()

"""A small model checkpoints every block. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

blocks = nn.ModuleList(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(6))
optimizer = torch.optim.SGD(blocks.parameters(), lr=0.01)
inputs = torch.randn(512, 256)

for _ in range(20):
    x = inputs
    for block in blocks:
        if "--fixed" in sys.argv:
            x = block(x)
            continue
        x = checkpoint(block, x, use_reentrant=False)  # planted
    x.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

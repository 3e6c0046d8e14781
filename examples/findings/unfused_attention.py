"""Attention is written by hand. Pass --fixed to apply the fix."""

import sys

import torch
import torch.nn.functional as F
from torch import nn


def attend(q, k, v):
    if "--fixed" in sys.argv:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    scores = q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5
    scores = scores.masked_fill(future, float("-inf"))
    weights = scores.softmax(-1)  # planted
    return weights @ v


project = nn.Linear(32, 3 * 64)
optimizer = torch.optim.SGD(project.parameters(), lr=0.01)
inputs, future = torch.randn(2, 512, 32), torch.ones(512, 512, dtype=torch.bool).triu(1)

for _ in range(14):
    q, k, v = project(inputs).view(2, 512, 3, 4, 16).permute(2, 0, 3, 1, 4)
    attend(q, k, v).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

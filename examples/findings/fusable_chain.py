"""An activation is eight passes over a large tensor. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn


def activation(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))  # planted


if "--fixed" in sys.argv:
    activation = torch.compile(activation)
up, down = nn.Linear(16, 1024), nn.Linear(1024, 16)
optimizer = torch.optim.SGD([*up.parameters(), *down.parameters()], lr=0.01)
inputs = torch.randn(1024, 16)

for _ in range(20):
    down(activation(up(inputs))).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

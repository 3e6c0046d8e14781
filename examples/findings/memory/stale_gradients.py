"""Gradients are cleared only after the next forward. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn

model = nn.Embedding(6144, 1024)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
tokens = torch.randint(6144, (64,))
bank = torch.randn(4096, 1024)

for _ in range(8):
    vectors = model(tokens)
    with torch.no_grad():
        nearest = (bank - vectors[0]).square().sum(1).argmin()
    loss = (vectors - bank[nearest]).square().mean()
    optimizer.zero_grad()  # planted
    loss.backward()
    optimizer.step()
    if "--fixed" in sys.argv:
        optimizer.zero_grad()

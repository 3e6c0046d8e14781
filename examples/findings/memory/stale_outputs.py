"""A step's outputs live on while the next step makes its own. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn

model = nn.Linear(8, 4096)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(1536, 8)

for _ in range(8):
    outputs = model(inputs).detach()  # planted
    optimizer.zero_grad()
    model(inputs[outputs[:, 0].topk(16).indices]).mean().backward()  # the hardest examples
    optimizer.step()
    if "--fixed" in sys.argv:
        del outputs

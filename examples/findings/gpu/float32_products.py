"""Large products run in full float32. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn

model = nn.Sequential(*(nn.Linear(4096, 4096, device="cuda") for _ in range(4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(2048, 4096, device="cuda")

for _ in range(20):
    with torch.autocast("cuda", torch.bfloat16, enabled="--fixed" in sys.argv):
        loss = model(inputs).square().mean()  # planted
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

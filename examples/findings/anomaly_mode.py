"""Anomaly detection was left on after debugging. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn

model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(8)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(64, 64)

with torch.autograd.set_detect_anomaly("--fixed" not in sys.argv):  # planted
    for _ in range(20):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

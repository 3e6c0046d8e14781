"""Inference runs with gradients on. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(200))).eval()

with torch.set_grad_enabled("--fixed" not in sys.argv):
    for batch in DataLoader(torch.randn(60, 16, 16), batch_size=None):
        labels = model(batch).argmax(-1)  # planted

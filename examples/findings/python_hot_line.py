"""Class weights are counted in Python at every step. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn

model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs, targets = torch.randn(256, 256), torch.randint(10, (256,))
all_labels = torch.randint(10, (200_000,)).tolist()


def class_weights():
    counts = [0] * 10
    for label in all_labels:
        counts[label] = counts[label] + 1  # planted
    return len(all_labels) / torch.tensor(counts)


counted_once = class_weights()
for _ in range(30):
    weights = counted_once if "--fixed" in sys.argv else class_weights()
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), targets, weights).backward()
    optimizer.step()

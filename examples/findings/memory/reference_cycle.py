"""Each step's result refers to itself, through a bound method. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn


class Result:
    def __init__(self, outputs):
        self.outputs = outputs
        if "--fixed" not in sys.argv:
            self.metrics = {"mean": self.mean}

    def mean(self):
        return self.outputs.mean()


model = nn.Linear(8, 512)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(256, 8)

for _ in range(600):
    result = Result(model(inputs))  # planted
    optimizer.zero_grad()
    result.mean().backward()
    optimizer.step()

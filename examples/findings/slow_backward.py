"""A large tensor is indexed in a loop. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn

model = nn.Linear(32, 256)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(48, 128, 32)

for _ in range(30):
    sequence = model(inputs)
    if "--fixed" in sys.argv:
        sequence = sequence.unbind()
    state = torch.zeros(128, 256)
    for t in range(len(inputs)):
        frame = sequence[t]  # planted
        state = torch.tanh(state + frame)
    optimizer.zero_grad()
    state.square().mean().backward()
    optimizer.step()

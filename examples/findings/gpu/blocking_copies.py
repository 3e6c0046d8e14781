"""Each batch is copied from pageable memory, and waited for. Pass --fixed to apply the fix."""

import sys

import torch
from torch import nn

is_fixed = "--fixed" in sys.argv
torch.set_float32_matmul_precision("high")
model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4))).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch = torch.zeros(1024, 2048, pin_memory=is_fixed)
noise = torch.rand(400_000)

for _ in range(30):
    inputs = batch.to("cuda", non_blocking=is_fixed)  # planted
    noise.exp().sin().cumsum(0)  # the host's own work, which the GPU's could hide
    model(inputs).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

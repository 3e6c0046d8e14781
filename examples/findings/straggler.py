"""Rank 1 alone logs at every step. Run it under torchrun; pass --fixed to apply the fix."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(512, 512))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(512, 512)

for _ in range(20):
    if dist.get_rank() == 1 and "--fixed" not in sys.argv:
        time.sleep(0.08)  # planted
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()

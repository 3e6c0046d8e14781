"""DDP all-reduces each accumulated batch. Run it under torchrun; pass --fixed to apply the fix."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(1024, 1024))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(8, 1024)
accumulating = model.no_sync if "--fixed" in sys.argv else contextlib.nullcontext

for _ in range(14):
    for batch in range(4):
        with accumulating() if batch < 3 else contextlib.nullcontext():
            model(inputs).square().mean().backward()  # planted
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()

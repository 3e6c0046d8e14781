"""Every sixth step waits for an upload. Pass --fixed to apply the fix."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(256, 256)


def upload_metrics():
    time.sleep(0.1)  # planted


with ThreadPoolExecutor() as background:
    for step in range(42):
        if step % 6 == 4:
            if "--fixed" in sys.argv:
                background.submit(upload_metrics)
            else:
                upload_metrics()
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

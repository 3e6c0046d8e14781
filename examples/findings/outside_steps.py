"""Each epoch waits for its checkpoint to be uploaded. Pass --fixed to apply the fix."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils.data import DataLoader

model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = DataLoader(torch.randn(12, 256, 256), batch_size=None)
held_out = DataLoader(torch.randn(3, 256, 256), batch_size=None)


def upload_checkpoint():
    time.sleep(0.2)  # planted


with ThreadPoolExecutor() as background:
    for _ in range(4):
        for inputs in batches:
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            loss = sum(model(inputs).square().mean() for inputs in held_out)
        if "--fixed" in sys.argv:
            background.submit(upload_checkpoint)
        else:
            upload_checkpoint()

"""Each epoch starts a worker, which is slow to open its data. Pass --fixed to apply the fix."""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader


def open_data(worker):
    time.sleep(0.3)  # planted


if __name__ == "__main__":
    model = nn.Linear(512, 512)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(
        torch.randn(12, 256, 512),
        batch_size=None,
        num_workers=1,
        worker_init_fn=open_data,
        persistent_workers="--fixed" in sys.argv,
        multiprocessing_context="fork",
    )
    for _ in range(4):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

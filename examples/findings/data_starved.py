"""Reading each sample keeps the loop waiting. Pass --fixed to apply the fix."""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Files(Dataset):
    def __len__(self):
        return 4 * 30

    def __getitem__(self, index):
        time.sleep(0.005)  # planted
        return torch.randn(32, 512)


if __name__ == "__main__":
    model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    workers = 4 if "--fixed" in sys.argv else 0
    for batch in DataLoader(Files(), batch_size=4, num_workers=workers):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

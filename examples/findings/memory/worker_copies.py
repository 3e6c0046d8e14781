"""A forked worker reads captions from a Python list. Pass --fixed to apply the fix."""

import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Captions(Dataset):
    def __init__(self):
        self.texts = [f"{number:04000d}" for number in range(24_000)]
        if "--fixed" in sys.argv:
            self.texts = np.array(self.texts, dtype="S4000")

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return float(len(self.texts[index]))  # planted


model = nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

for lengths in DataLoader(Captions(), 200, True, num_workers=1, multiprocessing_context="fork"):
    optimizer.zero_grad()
    model(lengths.float()[:, None]).mean().backward()
    optimizer.step()

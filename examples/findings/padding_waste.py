"""Short texts are all padded to 128 tokens. Pass --fixed to apply the fix."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader


def collate(rows):
    batch = pad_sequence(rows, batch_first=True)
    return batch if "--fixed" in sys.argv else F.pad(batch, (0, 128 - batch.shape[1]))


texts = [torch.randint(1, 100, (20 + index % 13,)) for index in range(320)]
model = nn.Sequential(nn.Embedding(100, 128), nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for tokens in DataLoader(texts, 16, collate_fn=collate):  # planted
    model(tokens).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

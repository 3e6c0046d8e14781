"""The loss is taken over a large vocabulary all at once. Pass --fixed to apply the fix."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

head = nn.Linear(8, 4096)
optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
hidden, labels = torch.randn(1024, 8), torch.randint(4096, (1024,))


def summed_loss(hidden, labels):
    return F.cross_entropy(head(hidden), labels, reduction="sum")  # planted


for _ in range(8):
    optimizer.zero_grad()
    if "--fixed" in sys.argv:
        chunks = zip(hidden.chunk(8), labels.chunk(8), strict=True)
        loss = sum(checkpoint(summed_loss, *chunk, use_reentrant=False) for chunk in chunks)
    else:
        loss = summed_loss(hidden, labels)
    (loss / len(labels)).backward()
    optimizer.step()

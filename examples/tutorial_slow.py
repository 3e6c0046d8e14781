"""Classifies sensor readings, with three everyday mistakes. See docs/tutorial.md."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Readings(Dataset):
    def __init__(self, count=1280):
        self.labels = torch.randint(4, (count,))
        self.signals = torch.randn(count, 96, 16) + self.labels.view(-1, 1, 1)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        mean = self.signals.mean()
        return self.signals[index] - mean, self.labels[index]


class Smoother(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.Linear(width, width))
        self.head = nn.Linear(width, 4)

    def forward(self, signal):
        features = self.encode(signal)
        state = torch.zeros_like(features[:, 0])
        for t in range(features.shape[1]):
            frame = features[:, t]
            state = state.lerp(frame, 0.1)
        return self.head(state), features


torch.manual_seed(0)
model = Smoother()
optimizer = torch.optim.AdamW(model.parameters())
sizes = []
for signal, label in DataLoader(Readings(), batch_size=32, shuffle=True):
    logits, features = model(signal)
    loss = nn.functional.cross_entropy(logits, label)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    sizes.append(features.detach())
print(f"loss {loss.item():.4f}, feature size {sum(f.std().item() for f in sizes) / len(sizes):.4f}")

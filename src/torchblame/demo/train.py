"""Trains a small classifier of noisy waveforms, with some everyday mistakes left in."""

import math

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

FRAMES, BANDS, WIDTH, CLASSES = 96, 16, 128, 4
BATCH, STEPS = 32, 20


class Waveforms(Dataset[tuple[Tensor, int]]):
    def __len__(self) -> int:
        return BATCH * STEPS

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        label = index % CLASSES
        wave = [math.sin(0.1 * (label + 1) * t + index) for t in range(FRAMES * BANDS)]
        signal = torch.tensor(wave).view(FRAMES, BANDS)
        return signal + 0.1 * torch.randn_like(signal), label


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(BANDS, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, signal: Tensor) -> Tensor:
        features = self.encoder(signal)
        state = torch.zeros(len(signal), WIDTH)
        for t in range(FRAMES):
            frame = features[:, t]
            state = 0.9 * state + frame.relu()
        logits: Tensor = self.head(state)
        return logits


def main() -> None:
    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    history = []
    for step, (signal, label) in enumerate(DataLoader(Waveforms(), BATCH, shuffle=True)):
        loss = nn.functional.cross_entropy(model(signal), label)
        optimizer.zero_grad()
        loss.backward()
        history.append(model.encoder(signal).detach())
        optimizer.step()
        if step % 5 == 4:
            print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()

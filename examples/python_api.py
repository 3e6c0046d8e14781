"""Profile part of a program from inside it: python examples/python_api.py"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchblame


@torchblame.region("augment")
def augment(images):
    return torch.stack([image.roll(1, -1) + 0.1 * torch.randn_like(image) for image in images])


def save_trace(profiler):
    profiler.export_chrome_trace(profiler.out / f"step-{profiler.step_num}.json.gz")


def main():
    data = TensorDataset(torch.randn(768, 1, 28, 28), torch.randint(10, (768,)))
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 26 * 26, 10))
    optimizer = torch.optim.AdamW(model.parameters())

    schedule = torchblame.schedule(wait=2, warmup=2, active=6, repeat=1)
    with torchblame.profile(schedule=schedule, on_trace_ready=save_trace) as profiler:
        for images, labels in DataLoader(data, batch_size=64):
            loss = nn.functional.cross_entropy(model(augment(images)), labels)
            with torchblame.region("update"):
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            profiler.step()

    print(profiler.summary())
    print(torchblame.load(profiler.out).regions)


if __name__ == "__main__":
    main()

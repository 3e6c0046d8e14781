"""Profile a Catalyst runner: python examples/with_catalyst.py"""

import torch
from catalyst import dl
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchblame.integrations.catalyst import ProfilerMixin


class Runner(ProfilerMixin, dl.SupervisedRunner):
    pass


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(784, 512)
        self.head = nn.Linear(512, 10)

    def forward(self, images):
        features = self.hidden(images).relu()
        return self.head(features)


def loader(size):
    data = TensorDataset(torch.rand(size, 784), torch.randint(10, (size,)))
    return DataLoader(data, batch_size=128)


if __name__ == "__main__":
    model = Classifier()
    runner = Runner()
    runner.train(
        model=model,
        criterion=nn.CrossEntropyLoss(),
        optimizer=torch.optim.Adam(model.parameters()),
        loaders={"train": loader(2048), "valid": loader(512)},
        profiler=True,
    )
    print(runner.profiler.summary())
    print(runner.profiler.summary("--stage", "validate", "--by", "module"))

"""Profile a Lightning model: python examples/with_lightning.py"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchblame.integrations.lightning import BlameProfiler


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 32))
        self.decoder = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 784))

    def training_step(self, batch):
        [images] = batch
        code = self.encoder(images)
        return nn.functional.mse_loss(self.decoder(code), images)

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def loader(size):
    return DataLoader(TensorDataset(torch.rand(size, 784)), batch_size=128)


if __name__ == "__main__":
    profiler = BlameProfiler(dirpath="torchblame-runs/lightning", filename="perf", row_limit=8)
    trainer = lightning.Trainer(
        profiler=profiler, max_epochs=2, logger=False, enable_checkpointing=False
    )
    trainer.fit(Autoencoder(), loader(2048), loader(512))
    print("The report is in torchblame-runs/lightning/fit-perf.txt")

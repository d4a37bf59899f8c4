"""A whole Lightning trainer from one YAML file. One price in its data is wrong.

python examples/lightning_cli/train.py fit --config examples/lightning_cli/config.yaml
"""

import torch
from lightning import LightningModule
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class PriceModel(LightningModule):
    def __init__(self, width: int = 32, batch_size: int = 16):
        super().__init__()
        self.batch_size = batch_size
        self.net = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 1))

    def training_step(self, batch):
        features, prices = batch
        targets = prices.log()
        loss = nn.functional.mse_loss(self.net(features).squeeze(1), targets)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def on_train_end(self):
        print(f"final loss {self.trainer.callback_metrics['train_loss']:.4f}")

    def train_dataloader(self):
        features = torch.rand(320, 8)
        prices = 1 + features.sum(1)
        prices[200] = -1  # stands for "not known" in the data
        return DataLoader(TensorDataset(features, prices), self.batch_size, shuffle=True)


if __name__ == "__main__":
    LightningCLI(PriceModel)

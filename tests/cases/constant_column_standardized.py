"""A table is standardized in place before training, and one of its columns never varies."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {"phase": "forward", "cause": "zero-over-zero"}


def run():
    torch.manual_seed(0)
    table = torch.randn(24, 5)
    table[:, 3] = 1
    table -= table.mean(0)
    table /= table.std(0)  # origin
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
    for rows, targets in DataLoader(TensorDataset(table, torch.randn(24, 1)), 8, shuffle=True):
        F.huber_loss(model(rows), targets).backward()

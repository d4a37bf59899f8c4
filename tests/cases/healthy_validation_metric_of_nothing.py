"""Validation computes a loss for each subgroup with a loss module. One subgroup is empty, and the
summary skips it."""

import torch
from torch import nn

EXPECT = None


def run():
    torch.manual_seed(0)
    model, criterion = nn.Linear(4, 1), nn.MSELoss()
    x, y, group = torch.randn(8, 4), torch.randn(8, 1), torch.arange(8) % 2
    with torch.no_grad():
        predictions = model(x)
        losses = torch.stack([criterion(predictions[group == n], y[group == n]) for n in range(3)])
    assert losses[2].isnan()
    assert losses.nanmean().isfinite()

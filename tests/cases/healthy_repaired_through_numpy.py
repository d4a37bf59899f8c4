"""A ratio is NaN for an empty bin, and is mended through numpy, where no op sees it."""

import torch
from torch import nn

EXPECT = None


def run():
    torch.manual_seed(0)
    rates = torch.tensor([3.0, 0.0, 1.0]) / torch.tensor([6.0, 0.0, 4.0])
    rates.numpy()[1] = 0.5
    model = nn.Linear(3, 1)
    model(rates).square().sum().backward()
    assert model.weight.grad.isfinite().all()

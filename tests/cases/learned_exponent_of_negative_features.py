"""Generalized mean pooling learns its exponent. At the whole number 3 negative features are fine
going forward, but the exponent's gradient needs their log."""

import torch
from torch import nn

EXPECT = {"phase": "backward", "cause": "gradient-of-an-exponent"}


def run():
    torch.manual_seed(0)
    exponent = nn.Parameter(torch.tensor(3.0))
    features = nn.Conv2d(1, 4, 3)(torch.randn(2, 1, 6, 6))
    pooled = features.pow(exponent).mean((2, 3))  # origin
    pooled.square().mean().backward()

"""The usual graph normalization makes Inf for an isolated node, and overwrites it on the next
line."""

import torch
from torch import nn

EXPECT = None


def run():
    torch.manual_seed(0)
    adjacency = torch.tensor([[0.0, 1, 0], [1, 0, 0], [0, 0, 0]])
    scale = adjacency.sum(1).pow(-0.5)
    scale[scale == float("inf")] = 0
    layer = nn.Linear(4, 2)
    ((scale[:, None] * adjacency * scale) @ layer(torch.randn(3, 4))).sum().backward()
    assert layer.weight.grad.isfinite().all()

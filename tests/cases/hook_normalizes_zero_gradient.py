"""A hook balances a task's gradient to unit length. Once the hinge is met, that gradient is
zero."""

import torch
from torch import nn

EXPECT = {"phase": "backward", "cause": "zero-over-zero"}


def to_unit_length(grad):
    return grad / grad.norm()  # origin


def run():
    torch.manual_seed(0)
    features = nn.Linear(4, 3)(torch.randn(5, 4))
    ranking = features.clone()
    ranking.register_hook(to_unit_length)
    (features.square().mean() + (ranking - 10).relu().mean()).backward()

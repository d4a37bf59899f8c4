"""Fixed features are the log of counts, some of them zero, and are clamped before a model sees
them."""

import torch
from torch import nn

EXPECT = None


def run():
    torch.manual_seed(0)
    decibels = (10 * torch.randint(3, (6, 4)).log10()).clamp_(min=-80)
    model = nn.Linear(4, 2)
    model(decibels).tanh().mean().backward()
    assert decibels.min() == -80
    assert model.weight.grad.isfinite().all()

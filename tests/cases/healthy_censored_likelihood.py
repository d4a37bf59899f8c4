"""A survival likelihood has open intervals that end at Inf, and the bounds take no gradient."""

import torch
from torch import nn

EXPECT = None


def run():
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    lower, upper = torch.tensor([0.5, 1.0, -torch.inf]), torch.tensor([1.5, torch.inf, 0.2])
    centre = model(torch.randn(3, 3))[:, 0]
    mass = (upper - centre).sigmoid() - (lower - centre).sigmoid()
    (-mass.log().mean()).backward()
    assert model.weight.grad.isfinite().all()

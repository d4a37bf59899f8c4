"""A focal loss raises 1 - p to the power 0.25, and an easy example has p = 1 exactly."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "backward", "cause": "power-at-zero"}


def run():
    torch.manual_seed(0)
    model = nn.Linear(2, 2, bias=False)
    nn.init.eye_(model.weight)
    x, labels = torch.tensor([[0.3, 0.1], [30.0, -5.0]]), torch.tensor([1, 0])
    surprise = F.cross_entropy(model(x), labels, reduction="none")
    focus = (1 - (-surprise).exp()).pow(0.25)  # origin
    (focus * surprise).mean().backward()

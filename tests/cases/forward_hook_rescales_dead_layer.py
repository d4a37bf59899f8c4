"""A forward hook rescales each activation by its peak. All of one sample's units are off."""

import torch
from torch import nn

EXPECT = {"phase": "forward", "cause": "zero-over-zero"}


def rescale(module, inputs, output):
    return output / output.amax(-1, keepdim=True)  # origin


def run():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 2), nn.ReLU(), nn.Linear(2, 1))
    model[1].register_forward_hook(rescale)
    model(torch.randn(32, 4)).mean().backward()

"""A straight-through quantizer scales by the largest weight, and an adapter's second matrix starts
at zero."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "forward", "cause": "zero-over-zero"}


class Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        step = weight.abs().max() / 127
        levels = weight / step  # origin
        return levels.round() * step

    @staticmethod
    def backward(ctx, grad):
        return grad


def run():
    torch.manual_seed(0)
    down, up = nn.Linear(8, 2), nn.Parameter(torch.zeros(8, 2))
    x = torch.randn(4, 8)
    F.mse_loss(x + F.linear(down(x), Quantize.apply(up)), x.flip(0)).backward()

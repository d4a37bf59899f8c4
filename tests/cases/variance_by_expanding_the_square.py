"""A hand-written instance norm takes E[x^2] - E[x]^2 of a nearly constant signal, and rounding
makes that negative."""

import torch
from torch import nn

EXPECT = {"phase": "forward", "cause": "root-of-a-negative"}


class InstanceNorm(nn.Module):
    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = x.square().mean(-1, keepdim=True) - mean.square()
        return (x - mean) * torch.rsqrt(variance + 1e-6)  # origin


def run():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 8, 3), InstanceNorm(), nn.Conv1d(8, 1, 1))
    pressure = 1013 + 0.001 * torch.randn(4, 1, 40)
    model(pressure).abs().mean().backward()

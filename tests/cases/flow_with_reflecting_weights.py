"""A flow's mixing matrix starts as a permutation with determinant -1, and the likelihood takes
logdet rather than the log of its magnitude."""

import torch
from torch import nn

EXPECT = {"phase": "forward", "cause": "determinant-not-positive"}


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(3)[[1, 0, 2]])

    def forward(self, x):
        return x @ self.weight, torch.logdet(self.weight)  # origin


def run():
    torch.manual_seed(0)
    code, volume = Mixing()(torch.randn(8, 3))
    (code.square().sum(1).mean() / 2 - volume).backward()

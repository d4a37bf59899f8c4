"""A linear recurrence trains well on short sequences. Its transition has a spectral radius above
1, and a long sequence overflows it."""

import torch
from torch import nn

EXPECT = {"phase": "forward", "cause": "overflow"}


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.tensor([0.5, 0.9, 1.6]))

    def forward(self, inputs):
        state = torch.zeros(3)
        for x in inputs:
            state = torch.addcmul(x, self.decay, state)  # origin
        return state


def run():
    torch.manual_seed(0)
    model = nn.Sequential(Recurrence(), nn.LayerNorm(3), nn.Linear(3, 1))
    for length in (10, 40, 600):
        model(torch.rand(length, 3)).sum().backward()

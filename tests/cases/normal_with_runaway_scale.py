"""A policy's sampler rejects its mean. Two layers earlier, a gate written as exp(x) / (1 + exp(x))
overflowed."""

import torch
from torch import nn

EXPECT = {"phase": "forward", "cause": "exp-overflow"}


def run():
    torch.manual_seed(0)
    trunk, head = nn.Linear(3, 8), nn.Linear(8, 2)
    hidden = trunk(torch.tensor([[0.1, 0.2, 0.3], [900.0, -4.0, 0.5]]))
    odds = torch.exp(hidden)  # origin
    mean = head(hidden * odds / (1 + odds))
    torch.distributions.Normal(mean, 1.0).rsample()

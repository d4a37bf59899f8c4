"""An agent recovers the raw action from a stored tanh, which has rounded to exactly 1."""

import torch
from torch import nn
from torch.distributions import Normal

EXPECT = {"phase": "forward", "cause": "outside-the-domain"}


def run():
    torch.manual_seed(0)
    actor = nn.Linear(4, 2)
    states = torch.randn(6, 4)
    stored = torch.tanh(torch.randn(6, 2) + torch.tensor([0.0, 10.0]))
    raw = torch.atanh(stored)  # origin
    (-Normal(actor(states), 1.0).log_prob(raw).mean()).backward()

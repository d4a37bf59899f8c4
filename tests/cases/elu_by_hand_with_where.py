"""A hand-written ELU computes exp on both branches. The overflow is never selected, and meets its
zero gradient in backward."""

import torch
from torch import nn

EXPECT = {"phase": "forward", "cause": "exp-overflow"}


def run():
    torch.manual_seed(0)
    hidden = nn.Linear(4, 8)(150 * torch.randn(6, 4))
    below = hidden.exp() - 1  # origin
    torch.where(hidden > 0, hidden, below).mean().backward()

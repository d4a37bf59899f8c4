"""Points on a hyperboloid have an inner product of 1 with themselves, less rounding, and acosh
starts at 1."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"phase": "forward", "cause": "outside-the-domain"}


def run():
    torch.manual_seed(0)
    space = nn.Embedding(32, 5).weight
    time = (1 + space.square().sum(-1, keepdim=True)).sqrt()
    inner = time @ time.T - space @ space.T
    distance = torch.acosh(inner)  # origin
    F.cross_entropy(-distance, torch.arange(32).roll(1)).backward()

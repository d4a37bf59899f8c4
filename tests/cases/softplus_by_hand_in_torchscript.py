"""A scripted Mish activation spells softplus as log(1 + exp(x)). The loss is finite, since
tanh(Inf) is 1, but the gradient is not."""

import torch
from torch import nn

EXPECT = {"phase": "forward", "cause": "exp-overflow"}


def mish(x):
    return x * torch.tanh(torch.log(1 + torch.exp(x)))


def run():
    torch.manual_seed(0)
    activation = torch.jit.trace(mish, torch.zeros(2))
    layer = nn.Linear(4, 6)
    hidden = activation(layer(200 * torch.randn(8, 4)))  # origin
    hidden.mean().backward()

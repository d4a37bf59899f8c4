"""Messages are pooled into nodes by a maximum that starts at -Inf. Nodes that got none are set to
zero."""

import torch
from torch import nn

EXPECT = None


def run():
    torch.manual_seed(0)
    layer = nn.Linear(3, 2)
    receivers = torch.tensor([0, 0, 2, 2])[:, None].expand(4, 2)
    pooled = torch.full((4, 2), -torch.inf)
    pooled = pooled.scatter_reduce(0, receivers, layer(torch.randn(4, 3)), "amax")
    pooled.masked_fill(pooled.isinf(), 0).sum().backward()
    assert layer.weight.grad.isfinite().all()

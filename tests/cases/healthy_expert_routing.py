"""A router keeps two experts a token by writing their scores into a table of -Inf. Some experts
get no tokens."""

import torch
from torch import nn

EXPECT = None


def run():
    torch.manual_seed(0)
    router, experts = nn.Linear(4, 8), nn.ModuleList(nn.Linear(4, 4) for _ in range(8))
    x = torch.randn(3, 4)
    best, chosen = router(x).topk(2)
    gates = torch.full((3, 8), -torch.inf).scatter(1, chosen, best).softmax(-1)
    mixed = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        (rows,) = (chosen == number).any(1).nonzero(as_tuple=True)
        mixed.index_add_(0, rows, gates[rows, number, None] * expert(x[rows]))
    mixed.square().mean().backward()
    assert router.weight.grad.isfinite().all()

"""Dynamic time warping fills a table whose border is Inf."""

import torch

EXPECT = None


def run():
    torch.manual_seed(0)
    query, reference = torch.randn(4, requires_grad=True), torch.randn(5)
    cost = (query[:, None] - reference).square()
    table = torch.full((5, 6), torch.inf)
    table[0, 0] = 0
    for i in range(4):
        for j in range(5):
            before = torch.stack([table[i, j], table[i, j + 1], table[i + 1, j]])
            table[i + 1, j + 1] = cost[i, j] + before.min()
    table[-1, -1].backward()
    assert query.grad.isfinite().all()

"""Scratch tensors full of NaN are freed between steps, and the allocator hands their memory to
healthy ones."""

import torch
from torch import nn

EXPECT = None


def run():
    torch.manual_seed(0)
    model = nn.Linear(16, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(5):
        scratch = torch.zeros(16, 16) / 0
        assert scratch.isnan().all()
        del scratch
        batch = torch.empty(16, 16).normal_()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    assert model.weight.isfinite().all()

"""A Hessian and a directional derivative are taken through a softmax with a masked class."""

import torch

EXPECT = None


def surprise(logits):
    return -logits.masked_fill(torch.tensor([False, True, False]), -torch.inf).log_softmax(0)[0]


def run():
    torch.manual_seed(0)
    logits = torch.randn(3)
    _, slope = torch.func.jvp(surprise, (logits,), (torch.ones(3),))
    assert slope.isfinite()
    assert torch.func.hessian(surprise)(logits).isfinite().all()

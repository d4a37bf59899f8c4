"""One transcript cannot be aligned, and the loss is told to count it as zero."""

import torch
from torch import nn

EXPECT = None


def run():
    torch.manual_seed(0)
    logits = torch.randn(4, 2, 6, requires_grad=True)
    letters = torch.tensor([[1, 2, 0, 0, 0], [1, 2, 3, 4, 5]])
    loss = nn.CTCLoss(zero_infinity=True)(logits.log_softmax(-1), letters, (4, 4), (2, 5))
    loss.backward()
    assert loss.isfinite()
    assert logits.grad.isfinite().all()
